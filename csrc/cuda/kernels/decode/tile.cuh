// A worker's tile of rows: where its tokens come from, and where its results go.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/decode/pairs.cuh"
#include "cuda/kernels/decode/slices.cuh"
#include "cuda/kernels/decode/units.cuh"

namespace jaxflash::cuda::decode {

// A worker keeps its tile in shared memory, since the sums need its registers.
struct TileState {
  Worker worker;
  Item item;
  StoredRows stored;
  unsigned first;  // row, of the sequence's
  int count;
  int slot;        // for the worker's part of a cut item, or else -1
  Interval plain;  // the keys that every row sees, or none if an option changes scores
  Row rows[kMostTileRows];

  // The whole warp calls both. The second can wait until the first keys are on their way.
  JAXFLASH_DEVICE void take(const Parameters& parameters, const Worker& owner, const Share& share) {
    const Item& taken = share.item;
    const StoredRows all = parameters.plan.rows_of(parameters.call.attention.mask, taken.b);
    const unsigned start = (taken.pass * parameters.team_tiles + owner.tile) * parameters.tile_rows;
    if (lane_index() == 0) {
      worker = owner;
      item = taken;
      stored = all;
      first = start;
      slot = share.is_cut() ? 2 * owner.index + share.is_first() : -1;
      count = clamped<int>(all.count * parameters.group - start, 0, parameters.tile_rows);
    }
    __syncwarp();
  }

  template <bool kFindsPlain = false>
  JAXFLASH_DEVICE void list_rows(const Parameters& parameters) {
    const Mask& mask = parameters.call.attention.mask;
    const int group = parameters.group;
    const unsigned index = first + smaller<int>(lane_index(), count - 1);
    const int query = index / group;
    const Interval around = mask.around<Side::kQueries>(
        item.b, first_position(parameters, item.b, stored.count) + query);
    const Interval keys = query < mask.queries.length(item.b) ? around : Interval{};
    if constexpr (kFindsPlain) {
      const Interval all{__reduce_max_sync(kAllLanes, keys.begin),
                         __reduce_min_sync(kAllLanes, keys.end)};
      if (lane_index() == 0) plain = parameters.has_options ? Interval{} : all;
    }
    if (lane_index() < kMostTileRows) {
      rows[lane_index()] = {query, worker.key_head * group + static_cast<int>(index % group), keys};
    }
    __syncwarp();
  }
};

template <class Real>
class Tile {
 public:
  JAXFLASH_DEVICE Tile(const Parameters& parameters, TileState& state)
      : parameters_(parameters), attention_(parameters.call.attention), state_(state) {}

  template <bool kFindsPlain = false>
  JAXFLASH_DEVICE void list_rows() const {
    state_.list_rows<kFindsPlain>(parameters_);
  }

  // The whole warp calls this.
  JAXFLASH_DEVICE MaskSlices slice(Interval keys) const {
    if constexpr (kHasMaskMod) {
      const int first = state_.first;
      return MaskSlices::of(
          RowBounds(parameters_, state_.item.b, state_.worker.key_head, {first, first + rows()}),
          keys);
    } else {
      return {};
    }
  }

  JAXFLASH_DEVICE int rows() const { return state_.count; }
  JAXFLASH_DEVICE bool is_cut() const { return state_.slot >= 0; }

  // Those past the last repeat it.
  JAXFLASH_DEVICE const Row& row(int index) const { return state_.rows[index]; }

  template <class Element>
  JAXFLASH_DEVICE Element* at(const TokenArray& array, const Row& row) const {
    return array.at<Element>(state_.stored.batch, state_.stored.first + row.query, row.head);
  }

  JAXFLASH_DEVICE int64_t output_offset(const Row& row) const {
    return parameters_.call.output.offset(state_.stored.batch, state_.stored.first + row.query,
                                          row.head);
  }

  // The table's entry for this lane's key in the step from `first`, or 0 with no table. It is -1
  // for a key outside `keys`, or one that the mask function hides from every row, which must then
  // be listed.
  JAXFLASH_DEVICE int entry_of(int first, Interval keys, const MaskSlices& slices) const {
    const Pages& pages = parameters_.plan.pages;
    const int key = first + lane_index();
    if constexpr (kHasMaskMod) {
      if (__builtin_expect(!slices.shows(first), false) &&
          (!keys.contains(key) || slices.hides(first) || !is_shown(key)))
        return -1;
    }
    return !keys.contains(key) ? -1 : pages.tables ? pages.entry_of(state_.item.b, key) : 0;
  }

  // Which of the tokens from `first_token` holds a key, or -1 if none does.
  JAXFLASH_DEVICE int token_of(int key, int entry) const {
    const Pages& pages = parameters_.plan.pages;
    if (!pages.tables) return entry < 0 ? -1 : key;
    return pages.page_in(entry) < 0 ? -1 : pages.token_of(entry, key);
  }

  template <class Element>
  JAXFLASH_DEVICE const Element* first_token(const TokenArray& array) const {
    const Plan& plan = parameters_.plan;
    const int64_t first = plan.pages.tables ? 0 : plan.first_key(attention_.mask, state_.item.b);
    return array.at<Element>(0, 0, state_.worker.key_head) + first * array.token_stride();
  }

  JAXFLASH_DEVICE Real scale() const {
    return attention_.score.scale_of<Real>(state_.item.b) *
           descale(attention_.score.score_descales);
  }

  // Whether `make_logits` would change nothing, if all these keys are present. Needs
  // `list_rows<true>`.
  JAXFLASH_DEVICE bool is_plain(Interval keys, const MaskSlices& slices) const {
    return state_.plain.covers(keys) && (!kHasMaskMod || slices.shows(keys.begin));
  }

  // Turns scaled dot products into logits. `each(visit)` calls `visit(score, pair)`.
  template <class Math, class Each>
  JAXFLASH_DEVICE void make_logits(Each each) const {
    const ScoreRule<Real> rule(attention_, ScoreConstants<Real>::of(attention_.score));
    const int b = state_.item.b;
    const bool needs_position = rule.needs_distances() || kHasMaskMod || kHasScoreMod;
    const Pairs<Real, Math, Each> pairs{attention_, rule, b, needs_position ? position() : 0, each};
    rule(pairs);
    rule.hide(attention_.mask, {.mask_array = rule.template has<kMaskArray>()}, pairs);
    each([&](Real& x, Pair pair) {
      if (!pair.is_present || !pair.row.keys.contains(pair.key)) x = -INFINITY;
    });
  }

  // Needs dropout.
  JAXFLASH_DEVICE bool keeps(const Row& row, int key) const {
    const DropoutPattern pattern =
        attention_.dropout.pattern(attention_.shape, state_.item.b, row.head);
    return pattern.keeps(pattern.counter(row.query, key), key);
  }

  // Leaves this worker's part of a cut item's row, but for the weighted sum, whose place it gives.
  JAXFLASH_DEVICE Real* leave(int index, const RowTotals<Real>& totals, bool is_writer) const {
    Real* const row = parameters_.partial<Real>(state_.slot, index);
    if (is_writer)
      *reinterpret_cast<RowTotals<Real>*>(row + parameters_.partial_width() - 4) = totals;
    return row;
  }

  // What finishing a row takes besides its totals.
  struct RowEnd {
    int64_t offset;  // of its statistics
    Real sink;
    Real gain;
  };

  JAXFLASH_DEVICE RowEnd end_of(const Row& row) const {
    const Shape& shape = attention_.shape;
    return {shape.row_offset(state_.stored.batch, row.head, state_.stored.first + row.query),
            per_head<Real>(attention_.score.sinks, shape, state_.item.b, row.head, -INFINITY),
            static_cast<Real>(attention_.dropout.keep_factor) *
                descale(attention_.score.value_descales)};
  }

  // Writes a whole row's statistics, and gives what its weighted sum must be multiplied by.
  JAXFLASH_DEVICE Real finish(const RowEnd& end, const RowTotals<Real>& totals,
                              bool is_writer) const {
    const FinishedRow<Real> finished = finish_row(totals.shift, totals.weights, end.sink);
    const int64_t offset = end.offset;
    const ForwardCall& call = parameters_.call;
    if (is_writer) static_cast<Real*>(call.lse)[offset] = finished.lse;
    if (is_writer && call.max_logits)
      static_cast<Real*>(call.max_logits)[offset] = totals.max_logit;
    if (is_writer && call.lse_remainder) {
      static_cast<Real*>(call.lse_remainder)[offset] = finished.lse_remainder;
    }
    return finished.output_factor * end.gain;
  }

  JAXFLASH_DEVICE const Parameters& parameters() const { return parameters_; }

 private:
  JAXFLASH_DEVICE int64_t position() const {
    return first_position(parameters_, state_.item.b, state_.stored.count);
  }

  JAXFLASH_DEVICE bool is_shown(int key) const {
    const int64_t first = position();
    // A function that reads no head needs one row of each query.
    const int stride = parameters_.plan.mod_blocks.heads > 1 ? 1 : parameters_.group;
    bool is_shown = false;
#pragma unroll 1
    for (int index = 0; index < rows() - 1 + stride && !is_shown; index += stride) {
      is_shown = mask_mod(attention_.mask,
                          row(smaller(index, rows() - 1)).indices(state_.item.b, first, key));
    }
    return is_shown;
  }

  JAXFLASH_DEVICE Real descale(const Descales& descales) const {
    return descales.of<Real>(state_.item.b, state_.worker.key_head);
  }

  const Parameters& parameters_;
  const Attention& attention_;
  TileState& state_;
};

// Of one of a thread's two rows, whose logits are `factor` times the scores that `softmax` was
// given.
template <class Softmax>
JAXFLASH_DEVICE RowTotals<float> totals_of(const Softmax& softmax, int half, float factor = 1) {
  return {__fmul_rn(softmax.shift(half), factor), softmax.sum(half),
          kFindsMaxima ? softmax.max_logit(half, factor) : 0};
}

// A warp's part of its worker's keys.
JAXFLASH_DEVICE Interval split_of(const Parameters& parameters, Interval keys, int warp) {
  const int last = parameters.splits() - 1;
  const int each = round_up((keys.end - keys.begin + last) >> parameters.split_shift, kWarpSize);
  const int begin = keys.begin + smaller((warp & last) * each, keys.end - keys.begin);
  return {begin, begin + smaller(each, keys.end - begin)};
}

// A block's shared memory, besides its kernel's own. `kSharers` consecutive warps are one worker.
template <int kWarps, int kSharers = 1>
struct SplitKvStorage {
  PrefixSums<kWarps> prefix_sums;
  TileState states[kWarps];
  Interval units_left[kWarps];

  // Calls `visit(tile, keys)` for the warp's part of each item. The tile's rows are not yet listed.
  template <class Real, class Visit>
  JAXFLASH_DEVICE void each_share(const Parameters& parameters, Visit visit) {
    const int warp = warp_index();
    Worker worker(parameters, (blockIdx.x * kWarps + warp) / kSharers >> parameters.split_shift);
    prefix_sums.open(parameters);
    if (worker.team >= parameters.teams) return;
    for (Interval left = prefix_sums.units_of(parameters, worker.team); !left.empty();) {
      const Share share = prefix_sums.share_from(parameters, left.begin, left.end);
      if (lane_index() == 0) units_left[warp] = {share.units.end, left.end};
      states[warp].take(parameters, worker, share);
      if (states[warp].count > 0)
        visit(Tile<Real>(parameters, states[warp]), split_of(parameters, share.keys, warp));
      left = units_left[warp];
      worker = states[warp].worker;
      __syncwarp();  // Every lane has left the tile's state.
    }
  }
};

}  // namespace jaxflash::cuda::decode
