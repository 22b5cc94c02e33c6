// The backward pass of one part of a call, by the formulas beside BackwardCall.
//
// Blocks of queries go one after another over the part's tiles of keys. A block's gradient is
// complete after its last tile, and the keys' gradients after the last block.
#pragma once

#include "core/softmax.h"
#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/logits.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real>
class Backward {
 public:
  Backward(const BackwardCall& call, const Functions& functions, const Part& part, Gradients wanted,
           Scratch& scratch)
      : call_(call),
        attention_(call.attention),
        shape_(attention_.shape),
        part_(part),
        wanted_(wanted),
        owned_keys_(wanted.of_keys ? part.keys.end - part.keys.begin : 0),
        mods_(scratch, functions, true),
        capture_sums_(wanted.of_captures, scratch),
        logits_(scratch, attention_, mods_),
        tile_(scratch, attention_),
        query_rows_(take_matrix<Real>(scratch, kBlockQueries, shape_.head_size)),
        cotangent_rows_(take_matrix<Real>(scratch, kBlockQueries, shape_.value_size)),
        queries_(scratch, shape_.head_size),
        cotangents_(scratch, shape_.value_size),
        query_gradients_(scratch, shape_.head_size),
        // One strip more than they need, so that a strip's rows spread over the cache's sets.
        probabilities_(take_matrix<Real>(scratch, kTileKeys, kBlockQueries + kWidth)),
        score_gradients_(take_matrix<Real>(scratch, kTileKeys, kBlockQueries + kWidth)),
        key_gradients_(take_matrix<Real>(scratch, owned_keys_, shape_.head_size)),
        value_gradients_(take_matrix<Real>(scratch, owned_keys_, shape_.value_size)),
        by_query_(take_matrix<Real>(
            scratch, kWidth, larger(kTileKeys, larger(shape_.head_size, shape_.value_size)))),
        outputs_(take_matrix<Real>(scratch, shape_.value_size, kWidth)) {}

  void run(const SegmentIndex& segments) {
    fill(key_gradients_.data, owned_keys_ * key_gradients_.stride, 0);
    fill(value_gradients_.data, owned_keys_ * value_gradients_.stride, 0);
    for (int head = part_.heads.begin; head < part_.heads.end; ++head) {
      for (int first = part_.queries.begin; first < part_.queries.end; first += kBlockQueries) {
        const Interval queries{first, smaller(first + kBlockQueries, part_.queries.end)};
        block_.locate(attention_.mask, segments, {part_.b, {head, head + 1}, queries});
        if (wanted_.of_queries || !intersection(block_.reach, part_.keys).empty()) run_block(head);
      }
    }
    if (!wanted_.of_keys) return;
    const TokenRun keys{part_.b, shape_.key_head_of(part_.heads.begin), part_.keys.begin,
                        owned_keys_};
    write_tokens(attention_.dtype, call_.key_gradient, keys, key_gradients_, scale());
    write_tokens<Real>(attention_.dtype, call_.value_gradient, keys, value_gradients_,
                       attention_.dropout.keep_factor);
  }

 private:
  using Reals = Vector<Real>;
  static constexpr int kWidth = kStrip<Real>;

  Real scale() const { return attention_.score.scale_of<Real>(part_.b); }

  void run_block(int head) {
    for (int s = 0; s < block_.count; ++s) start(s);
    block_.for_tiles(attention_.mask, mods_, part_.keys, 0,
                     [&](Interval tile, const Interval* visible) {
                       tile_.read(attention_, part_.b, head, tile);
                       for (int s = 0; s < block_.count; ++s) {
                         if (!visible[s].empty())
                           differentiate(s, visible[s], visible[s].begin - tile.begin);
                       }
                       if (wanted_.of_keys) add_to_keys(tile, visible);
                     });
    capture_sums_.finish_block();
    if (!wanted_.of_queries) return;
    for (int s = 0; s < block_.count; ++s) finish(s);
  }

  void start(int s) {
    const Strip<Real>& strip = block_.strips[s];
    TokenRun lanes = strip.queries;
    lanes.count = kWidth;
    const int64_t first = shape_.row_offset(lanes.b, lanes.head, lanes.first);
    const Real* lse = static_cast<const Real*>(call_.lse);
    const Real* lse_remainder = static_cast<const Real*>(call_.lse_remainder);
    const Real* lse_cotangent = static_cast<const Real*>(call_.lse_cotangent);
    // A query that saw no key is read as zeros, like padding.
    const auto is_live = [&](int lane) {
      return strip.sees_keys(lane) && lse[first + lane] != kHidden<Real>;
    };
    // A spoiled query reaches its own keys through an offset of NaN, and no other segment's.
    uint64_t spoiled = 0;
    const auto read = [&](const TokenArray& array, Matrix<Real> rows, Matrix<Real> columns) {
      read_tokens(rows, attention_.dtype, array, lanes, is_live);
      if (attention_.mask.queries.segments) spoiled |= clear_spoiled_rows(rows, kWidth);
      transpose(columns, rows, kWidth, array.width);
    };
    read(attention_.query, query_rows_.from(s * kWidth), queries_[s]);
    read(call_.output_cotangent, cotangent_rows_.from(s * kWidth), cotangents_[s]);
    read_tokens(by_query_, attention_.dtype, call_.output, lanes, is_live);
    if (call_.output_remainder.data) {
      add_remainders(by_query_, attention_.dtype, call_.output_remainder, lanes, is_live);
    }
    transpose(outputs_, by_query_, kWidth, shape_.value_size);

    dot_columns(deltas_[s], outputs_, cotangents_[s], shape_.value_size);
    for (int lane = 0; lane < kWidth; ++lane) {
      offsets_[s][lane] = softmax_offset(is_live(lane) ? lse[first + lane] : kHidden<Real>);
      if (spoiled >> lane & 1) offsets_[s][lane] = NAN;
      remainders_[s][lane] = lse_remainder && is_live(lane) ? lse_remainder[first + lane] : 0;
      if (lse_cotangent && is_live(lane)) deltas_[s][lane] -= lse_cotangent[first + lane];
    }
    fill(query_gradients_[s].data, size_t{kWidth} * round_up(shape_.head_size, kLanes<Real>), 0);
  }

  // Sums in the order of `multiply`, so that `dp - delta` is exactly zero for a query's only key.
  static void dot_columns(Real* result, Matrix<Real> a, Matrix<Real> b, int rows) {
    for (int lane = 0; lane < kWidth; lane += kLanes<Real>) {
      Reals total = {};
      for (int first = 0; first < rows; first += kLongestRun) {
        Reals sum = {};
        for (int row = first; row < smaller(first + kLongestRun, rows); ++row) {
          sum += load(a[row] + lane) * load(b[row] + lane);
        }
        total += sum;
      }
      store(result + lane, total);
    }
  }

  // Leaves the kept probabilities and `ds` in the strip's columns of the tile's two matrices, where
  // `keys` begin at row `first_row`.
  void differentiate(int s, Interval keys, int first_row) {
    const Strip<Real>& strip = block_.strips[s];
    const int count = keys.end - keys.begin;
    const Matrix<Real> p = probabilities_.from(first_row, s * kWidth);
    const Matrix<Real> ds = score_gradients_.from(first_row, s * kWidth);
    const Matrix<Real> key_rows = tile_.keys.from(first_row);

    multiply<Update::kSet>(p, as_is(key_rows), queries_[s], count, shape_.head_size);
    logits_.compute(p, strip, keys);
    multiply<Update::kSet>(ds, as_is(tile_.values.from(first_row)), cotangents_[s], count,
                           shape_.value_size);
    if (attention_.dropout.seeds) {
      const StripDropout<Real> dropout(attention_, strip.queries, keys.begin);
      const Real factor = attention_.dropout.keep_factor;
      through_softmax(s, p, ds, count, factor,
                      [&](Reals x, int row, int lane) { return dropout.apply(x, row, lane); });
    } else {
      through_softmax(s, p, ds, count, 1, [](Reals x, int, int) { return x; });
    }
    if (mods_.has_score()) mods_.differentiate_score(ds, s, keys, capture_sums_);
    if (wanted_.of_bias) add_to_bias(strip, keys, ds);
    if (logits_.has_slopes()) {
      update(ds, count, [slopes = logits_.slopes()](Reals dx, int row, int lane) {
        return dx == Real(0) ? dx : dx * load(slopes[row] + lane);  // A hidden slope may be NaN.
      });
    }
    if (wanted_.of_queries) {
      multiply<Update::kAdd>(query_gradients_[s], transposed(key_rows), ds, shape_.head_size,
                             count);
    }
  }

  // From logits and the cotangents of the rescaled probabilities, to kept probabilities and `dx`.
  template <class Keep>
  JAXFLASH_INLINE void through_softmax(int s, Matrix<Real> p, Matrix<Real> ds, int count,
                                       Real keep_factor, const Keep& keep) {
    update(p, count, [&](Reals logit, int row, int lane) {
      const Reals exponent = logit - load(offsets_[s] + lane) - load(remainders_[s] + lane);
      // A hidden key stays so beside an offset of NaN.
      const Reals probability = logit == kHidden<Real> ? Reals{} : exp<Real>(exponent);
      const Reals dp = keep(load(ds[row] + lane), row, lane);
      const Reals dx = probability * (dp * keep_factor - load(deltas_[s] + lane));
      store(ds[row] + lane, probability == Real(0) ? probability : dx);
      return keep(probability, row, lane);
    });
  }

  void add_to_bias(const Strip<Real>& strip, Interval keys, Matrix<Real> dx) {
    const BiasView& gradient = call_.bias_gradient;
    const int count = keys.end - keys.begin;
    // Whole vectors of rows are transposed, so start where that stays inside the tile.
    const int before = (dx.data - score_gradients_.data) / dx.stride % kLanes<Real>;
    transpose(by_query_, dx.from(-before), before + count, kWidth);
    const Matrix<Real> shares = by_query_.from(0, before);

    // Sum over the axes that the bias lacks here, so that the gradient is rounded less often.
    const int rows = gradient.queries > 1 ? strip.queries.count : 1;
    for (int row = rows; row < strip.queries.count; ++row) add_row(shares[0], shares[row], count);
    Real* sums = strip.template corner<Real>(gradient, keys.begin);
    for (int row = 0; row < rows; ++row, sums += gradient.query_stride()) {
      const int columns = gradient.keys > 1 ? count : 1;
      for (int key = columns; key < count; ++key) shares[row][0] += shares[row][key];
      add_row(sums, shares[row], columns);
    }
  }

  static void add_row(Real* __restrict sums, const Real* __restrict addends, int count) {
    for (int index = 0; index < count; ++index) sums[index] += addends[index];
  }

  void add_to_keys(Interval tile, const Interval* visible) {
    const int rows = tile.end - tile.begin;
    Interval strips;
    for (int s = 0; s < block_.count; ++s) {
      if (!visible[s].empty()) strips = hull(strips, {s, s + 1});
    }
    for (int s = strips.begin; s < strips.end; ++s) {
      const Interval done = visible[s].empty() ? Interval{tile.end, tile.end} : visible[s];
      for (const Matrix<Real>* matrix : {&probabilities_, &score_gradients_}) {
        fill(matrix->from(0, s * kWidth), done.begin - tile.begin, kWidth, 0);
        fill(matrix->from(done.end - tile.begin, s * kWidth), tile.end - done.end, kWidth, 0);
      }
    }
    const int first = strips.begin * kWidth;
    const int depth =
        (strips.end - 1) * kWidth + block_.strips[strips.end - 1].queries.count - first;
    const auto add = [&](Matrix<Real> gradients, Matrix<Real> weights, Matrix<Real> tokens) {
      multiply_across<Update::kAdd>(gradients.from(tile.begin - part_.keys.begin),
                                    as_is(weights.from(0, first)), tokens.from(first), rows, depth,
                                    tokens.stride);
    };
    add(value_gradients_, probabilities_, cotangent_rows_);
    add(key_gradients_, score_gradients_, query_rows_);
  }

  void finish(int s) {
    const TokenRun& run = block_.strips[s].queries;
    if (call_.scale_gradient) {
      Real shares[kWidth];
      dot_columns(shares, queries_[s], query_gradients_[s], shape_.head_size);
      read_row(
          static_cast<Real*>(call_.scale_gradient) + shape_.row_offset(run.b, run.head, run.first),
          shares, run.count);
    }
    if (call_.query_gradient.data) {
      transpose(by_query_, query_gradients_[s], shape_.head_size, kWidth);
      write_tokens(attention_.dtype, call_.query_gradient, run, by_query_, scale());
    }
  }

  const BackwardCall& call_;
  const Attention& attention_;
  const Shape& shape_;
  const Part part_;
  const Gradients wanted_;
  const int owned_keys_;
  BlockMods<Real> mods_;
  BlockSums capture_sums_;
  Logits<Real> logits_;
  KeyTile<Real> tile_;

  // The block's queries and cotangents, with a row for each query and with a column for each.
  Matrix<Real> query_rows_;
  Matrix<Real> cotangent_rows_;
  StripMatrices<Real> queries_;
  StripMatrices<Real> cotangents_;
  StripMatrices<Real> query_gradients_;  // before the scale

  // A row for each key of the tile, and a column for each query of the block.
  Matrix<Real> probabilities_;
  Matrix<Real> score_gradients_;

  // A row for each key of the part, before the scale and dropout's factor.
  Matrix<Real> key_gradients_;
  Matrix<Real> value_gradients_;

  // For one strip at a time, on the way in or out.
  Matrix<Real> by_query_;
  Matrix<Real> outputs_;

  Block<Real> block_;
  Real offsets_[Block<Real>::kMaxStrips][kWidth];
  Real remainders_[Block<Real>::kMaxStrips][kWidth];  // of the offsets
  Real deltas_[Block<Real>::kMaxStrips][kWidth];
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
