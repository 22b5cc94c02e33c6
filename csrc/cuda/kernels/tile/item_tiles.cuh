// Which tiles of columns an item sees, in a tensor-core kernel.
#pragma once

#include "cuda/kernels/common/plan.cuh"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/common/step.cuh"
#include "cuda/kernels/tile/visibility.cuh"

namespace jaxflash::cuda {

// The columns that an item's rows see, before the mask array.
struct Reach {
  Interval any;  // of some row
  Interval all;  // of every row, but for holes
  bool has_holes;
  int phase = 0;  // see `next_phase`
};

template <Side kSide, int kRows, int kColumns, bool kGeneral, bool kPaged>
class ItemTiles {
 public:
  // Tiles start where the item's columns do. The query accumulator, dropout, a bias and FP8 values
  // need that to be a multiple of 16.
  //
  // Where queries do not see the first key, their tiles end with their last key instead. Under a
  // causal window or among documents, only the two outer tiles then need masking, and every row
  // sees a key in the first that it takes. Paged tiles keep their start, which a page may dictate.
  JAXFLASH_DEVICE ItemTiles(const Plan& plan, const Reach& reach, int alignment = kWarpRows) {
    if constexpr (kIsInvariant) {
      start_ = reach.any.begin - (reach.any.begin - reach.phase) % kColumns;
      count_ = ceil_div(reach.any.end - start_, kColumns);
      return;
    }
    if constexpr (kHasMaskMod) alignment = mask_alignment(kColumns);
    start_ = reach.any.begin / alignment * alignment;
    count_ = ceil_div(reach.any.end - start_, kColumns);
    descends_ =
        kSide == Side::kQueries && !(kPaged && plan.pages.tables) && start_ > 0 && count_ > 0;
    if (descends_) start_ = larger(round_up(reach.any.end, alignment) - count_ * kColumns, 0);
  }

  JAXFLASH_DEVICE int count() const { return count_; }

  JAXFLASH_DEVICE int column_of(int index) const {
    // Queries take their latest keys first: those often score highest, which settles the softmax.
    if (kSide == Side::kQueries && !kIsInvariant)
      index = (descends_ || index == 0 ? count_ - index : index) - 1;
    return start_ + index * kColumns;
  }

  struct Rectangle {
    Interval queries;
    Interval keys;
  };

  JAXFLASH_DEVICE static Rectangle rectangle_of(const TileCoord& tile) {
    const Interval rows{tile.row + lead_of(tile), tile.row + kRows};
    const Interval columns{tile.column, tile.column + kColumns};
    return kSide == Side::kQueries ? Rectangle{rows, columns} : Rectangle{columns, rows};
  }

  JAXFLASH_DEVICE static int next_phase(const Mask& mask, const Plan& plan, const TileCoord& coord,
                                        int least) {
    return cuda::next_phase<kColumns>(mask, plan, coord.b,
                                      {coord.row + lead_of(coord), coord.row + kRows}, least);
  }

  JAXFLASH_DEVICE static Reach reach_of(const Mask& mask, const Plan& plan, const TileCoord& coord,
                                        int phase = 0) {
    Interval any{INT32_MAX, 0};
    Interval all{0, INT32_MAX};
    bool has_holes = false;
    const int count = kPaged ? plan.rows_of(mask, coord.b).count : mask.queries.count;
#pragma unroll 1
    for (int row = lead_of(coord) + lane_index(); row < kRows; row += kWarpSize) {
      RowSpan span = plan.span<kSide>(mask, coord.b, coord.row + row);
      if (kIsInvariant && span.origin % kColumns != phase) span = {};
      // Queries past the array's end are never written, so they need no masking, unless a score
      // function may give them NaN.
      if (kSide == Side::kQueries && !kHasScoreMod && coord.row + row >= count) break;
      any = hull(span.columns, any);
      all = intersection(all, span.columns);
      has_holes |= span.has_holes;
    }
    return {{__reduce_min_sync(kAllLanes, any.begin), __reduce_max_sync(kAllLanes, any.end)},
            {__reduce_max_sync(kAllLanes, all.begin), __reduce_min_sync(kAllLanes, all.end)},
            __any_sync(kAllLanes, has_holes) != 0,
            phase};
  }

  // A tile's flags, or kStop if nothing in it is visible.
  JAXFLASH_DEVICE static int classify(const Mask& mask, const Plan& plan, const Reach& reach,
                                      const TileCoord& tile) {
    const auto [queries, keys] = rectangle_of(tile);
    int flags = reach.all.covers(kSide == Side::kQueries ? keys : queries) ? 0 : Step::kPartial;
    if (!add_mask_flags<kGeneral>(mask, plan, tile, queries, keys, reach.has_holes, flags))
      return Step::kStop;
    if (kPaged && plan.pages.tables && plan.lacks_pages(tile.b, intersection(keys, reach.any))) {
      flags |= Step::kPartial | Step::kFindPages;
    }
    return flags;
  }

 private:
  // How many of a tile's rows lie before row 0.
  JAXFLASH_DEVICE static int lead_of(const TileCoord& tile) {
    return can_lead(kRows) ? larger(-tile.row, 0) : 0;
  }

  int start_;
  int count_;
  bool descends_ = false;
};

// What a warp sees at `coord`, in a partial step.
template <Side kSide, int kColumns, bool kGeneral, bool kPaged>
JAXFLASH_DEVICE FragmentBits<kColumns> visible_in(const Mask& mask, const Plan& plan,
                                                  WarpSpans spans, const TileCoord& coord,
                                                  int flags) {
  FragmentBits<kColumns> bits = spans.bits<kColumns>(coord.column);
  ScoreRule<float, kGeneral ? kAnyOptions : 0>::hide(
      mask, Step::doubts_in(flags), VisiblePairs<kSide, kColumns>{mask, coord, bits});
  if (kPaged && flags & Step::kFindPages) find_pages(plan.pages, coord, bits);
  __syncwarp();
  return bits;
}

}  // namespace jaxflash::cuda
