// Between the products, a few threads share each row and apply core's rules to its scores.
//
// They take several columns at a time. An option that is absent then costs one branch for all of
// them, and one that is present has its loads in flight together, so one kernel serves every call.
#pragma once

#include "core/score_rule.h"
#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/common/mods.cuh"
#include "cuda/kernels/simt/tile.cuh"
#include "cuda/kernels/simt/tile_iterator.cuh"

namespace jaxflash::cuda::simt {

inline constexpr int kBatch = 8;

// How a tile's scores are dealt out. Indices count from the tile's corner.
template <class Real>
struct Share {
  static constexpr int kSharers = kThreads / Tile<Real>::kRows;
  static constexpr int kWarpRows = kWarpSize / kSharers;
  // The columns that a row's threads cover with a batch each.
  static constexpr int kSweep = kSharers * kBatch;
  static_assert(kSweep % kDepth == 0, "a product's last step reads only what was swept");
  // Sharers are this many columns apart, which puts them in different banks.
  static constexpr int kRun = 4;

  JAXFLASH_DEVICE static int row() {
    return threadIdx.x / kWarpSize * kWarpRows + threadIdx.x % kWarpRows;
  }
  JAXFLASH_DEVICE static int sharer() { return threadIdx.x % kWarpSize / kWarpRows; }

  // Element `e` of the batch that starts at column `start`.
  JAXFLASH_DEVICE static int column(int start, int e) {
    return start + e / kRun * kRun * kSharers + e % kRun;
  }

  // Calls `take(start)` for each of this thread's batches.
  template <class Take>
  JAXFLASH_DEVICE static void sweep(const Visit& visit, Take take) {
#pragma unroll 1
    for (int first = 0; first < visit.count(); first += kSweep) take(first + sharer() * kRun);
  }

  JAXFLASH_DEVICE static Real sum(Real value) {
    for (int lane = kWarpRows; lane < kWarpSize; lane *= 2)
      value += __shfl_xor_sync(kAllLanes, value, lane);
    return value;
  }
  JAXFLASH_DEVICE static Real maximum(Real value) {
    for (int lane = kWarpRows; lane < kWarpSize; lane *= 2) {
      value = std::fmax(value, __shfl_xor_sync(kAllLanes, value, lane));
    }
    return value;
  }
};

// One row of a mask array, a bias or its gradient.
template <class Element, Side kRows>
struct BiasRow {
  Element* data;
  int stride;

  JAXFLASH_DEVICE BiasRow(const BiasView& array, int b, int head, int row)
      : data(array.plane<Element>(b, head) +
             int64_t{row} * (kRows == Side::kQueries ? array.query_stride() : array.key_stride())),
        stride(kRows == Side::kQueries ? array.key_stride() : array.query_stride()) {}

  JAXFLASH_DEVICE Element& operator[](int column) const { return data[int64_t{column} * stride]; }
};

// One thread's row, in one head, against one tile. Columns count from the tile's first.
template <class Real, Side kRows>
class Row {
 public:
  JAXFLASH_DEVICE Row(const Attention& attention, const RowSpan& span, int b, int head, int row,
                      const Visit& visit)
      : attention_(attention),
        b_(b),
        head_(head),
        row_(row),
        first_(visit.columns.begin),
        columns_{span.columns.begin - first_, span.columns.end - first_},
        doubts_{span.has_holes, visit.reads_mask},
        is_partial_(visit.is_partial),
        rule_(attention, ScoreConstants<Real>::of(attention.score)),
        scale_(rule_.template scale<kIsInvariant>(b, head)) {}

  // Turns a batch of dot products into logits, which are -inf where the pair is hidden, and gives
  // their slopes and what a score function was given.
  JAXFLASH_DEVICE void logits(int start, Real (&x)[kBatch], Real (&slopes)[kBatch],
                              Real (&mod_scores)[kBatch]) const {
    Pairs pairs{*this, start, x, slopes, mod_scores, in_interval(start)};
    rule_.hide(attention_.mask, doubts_, pairs);
#pragma unroll
    for (Real& slope : slopes) slope = 1;
    if (pairs.visible) rule_(pairs);
    if (pairs.visible != kAll) {
#pragma unroll
      for (int e = 0; e < kBatch; ++e) x[e] = pairs.sees(e) ? x[e] : -Real{INFINITY};
    }
  }

  // Which of a batch dropout keeps. Needs seeds.
  JAXFLASH_DEVICE void kept(int start, bool (&keeps)[kBatch]) const {
    const DropoutPattern pattern = attention_.dropout.pattern(attention_.shape, b_, head_);
#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      const int query = kRows == Side::kQueries ? row_ : token(start, e);
      const int key = kRows == Side::kQueries ? token(start, e) : row_;
      keeps[e] = pattern.keeps(pattern.counter(query, key), key);
    }
  }

  // The functions' arguments, for a column's index on its own side.
  JAXFLASH_DEVICE ModIndices<> indices(int token) const {
    constexpr bool kOwnsQueries = kRows == Side::kQueries;
    return {b_, head_, attention_.mask.position(b_, kOwnsQueries ? row_ : token),
            kOwnsQueries ? token : row_};
  }

  // The column's index on its own side.
  JAXFLASH_DEVICE int token(int start, int e) const {
    return first_ + Share<Real>::column(start, e);
  }

 private:
  static constexpr uint32_t kAll = (1u << kBatch) - 1;

  // A batch, as the score rule takes it. Arrays are read only at pairs that are still visible, and
  // so lie inside the problem.
  struct Pairs {
    using Math = FullMath;
    static constexpr bool kDefersFactor = false;

    const Row& row;
    int start;
    Real (&x)[kBatch];
    Real (&slopes)[kBatch];
    Real (&mod_scores)[kBatch];
    uint32_t visible;  // a bit for each

    JAXFLASH_DEVICE bool sees(int e) const { return visible >> e & 1; }
    JAXFLASH_DEVICE Real scale() const { return row.scale_; }

    JAXFLASH_DEVICE void each(auto visit) const {
#pragma unroll
      for (int e = 0; e < kBatch; ++e) visit(x[e], e);
    }

    JAXFLASH_DEVICE void each_with_bias(auto visit) const {
      const BiasRow<const Real, kRows> bias(row.attention_.score.bias, row.b_, row.head_, row.row_);
      Real biases[kBatch];
      each([&](Real, int e) { biases[e] = sees(e) ? bias[row.token(start, e)] : 0; });
      each([&](Real& score, int e) { visit(score, biases[e]); });
    }

    JAXFLASH_DEVICE HeadTerms<Real> head_terms(int) const {
      return row.rule_.head_terms(row.b_, row.head_);
    }
    JAXFLASH_DEVICE Real distance(int e) const {
      return static_cast<Real>(row.token(start, e) -
                               row.attention_.mask.template diagonal<kRows>(row.b_, row.row_));
    }
    JAXFLASH_DEVICE void take_slope(int e, Real slope) const { slopes[e] = slope; }

    JAXFLASH_DEVICE static bool has_score_mod() { return true; }
    JAXFLASH_DEVICE void apply_score_mod() const
      requires kHasScoreMod
    {
      each([&](Real score, int e) { mod_scores[e] = score; });
      update_few<JAXFLASH_SCORE_COST, Real, int>(
          [&](auto visit) { each(visit); },
          [&](Real score, int e) {
            return score_mod(row.attention_.score, row.indices(row.token(start, e)), score);
          });
    }

    JAXFLASH_DEVICE void keep_by_mask_mod()
      requires kHasMaskMod
    {
      if (!row.is_partial_) return;
#pragma unroll(kUnrollsMask ? kBatch : 1)
      for (int e = 0; e < kBatch; ++e) {
        if (!mask_mod(row.attention_.mask, row.indices(row.token(start, e)))) visible &= ~(1u << e);
      }
    }

    JAXFLASH_DEVICE void keep_by_segments(auto keeps) {
      const Mask& mask = row.attention_.mask;
      const int32_t own = mask.tokens<kRows>().segment(row.b_, row.row_);
      keep([&](int column) {
        return keeps(own, mask.tokens<opposite(kRows)>().segment(row.b_, column));
      });
    }

    JAXFLASH_DEVICE void keep_by_elements(const BiasView& array, auto keeps) {
      const BiasRow<const uint8_t, kRows> elements(array, row.b_, row.head_, row.row_);
      keep([&](int column) { return keeps(elements[column]); });
    }

    JAXFLASH_DEVICE void keep(auto keeps) {
      uint32_t left = 0;
      each([&](Real, int e) { left |= uint32_t{sees(e) && keeps(row.token(start, e))} << e; });
      visible = left;
    }
  };

  // A bit for each of the batch.
  JAXFLASH_DEVICE uint32_t in_interval(int start) const {
    if (columns_.covers({start, Share<Real>::column(start, kBatch - 1) + 1})) return kAll;
    uint32_t inside = 0;
#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      inside |= uint32_t{columns_.contains(Share<Real>::column(start, e))} << e;
    }
    return inside;
  }

  const Attention& attention_;
  int b_;
  int head_;
  int row_;
  int first_;
  Interval columns_;
  Doubts doubts_;
  bool is_partial_;
  ScoreRule<Real> rule_;
  Real scale_;
};

}  // namespace jaxflash::cuda::simt
