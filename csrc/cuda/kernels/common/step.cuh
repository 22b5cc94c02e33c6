// A "step" is one tile of columns that an item sees, and what must be masked in it.
#pragma once

#include "core/score_rule.h"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/kernels/common/schedule.cuh"

namespace jaxflash::cuda {

struct Step {
  enum Flag : int {
    kFirst = 1,            // of its item
    kLast = 2,             // of its item
    kPartial = 4,          // some elements may be hidden
    kCompareSegments = 8,  // some of them by segment ids that are not in runs
    kReadMask = 16,        // some of them by the mask array
    kFindPages = 32,       // some of them by missing pages
    kStop = 64,            // no step: the block has no more work
    kLarge = 128,          // from Hopper's loader: see QueryStatistics
  };

  TileCoord coord;  // of the whole tile
  int flags;
  int heads = 1;  // among which a tile's warps are shared out: see `Schedule::packed_heads`

  JAXFLASH_DEVICE static Doubts doubts_in(int flags) {
    return {(flags & kCompareSegments) != 0, (flags & kReadMask) != 0};
  }
};

// Gives false if segment ids, the mask array or the mask function hide the whole tile, and
// otherwise adds the flags that they ask for.
template <bool kMayHaveArray>
JAXFLASH_DEVICE bool add_mask_flags(const Mask& mask, const Plan& plan, const TileCoord& tile,
                                    Interval queries, Interval keys, bool has_holes, int& flags) {
  if (has_holes) {
    const int coverage = plan.segment_coverage(mask, tile.b, queries, keys);
    if (!(coverage & kSomeVisible)) return false;
    if (coverage & kSomeHidden) flags |= Step::kPartial | Step::kCompareSegments;
  }
  if (kMayHaveArray && mask.array.data) {
    const int coverage = plan.coverage(mask.array, tile.b, tile.head, queries, keys);
    if (!(coverage & kSomeVisible)) return false;
    if (coverage & kSomeHidden) flags |= Step::kPartial | Step::kReadMask;
  }
  if constexpr (kHasMaskMod) {
    const int coverage = plan.mod_coverage(mask, tile.b, tile.head, queries, keys);
    if (!(coverage & kSomeVisible)) return false;
    if (coverage & kSomeHidden) flags |= Step::kPartial;
  }
  return true;
}

// With `kIsInvariant`, queries take part only in tiles that start at their origin, or a whole
// number of tiles after it. So an item has a run of tiles for each remainder, or "phase", among its
// queries. Gives the first from `least` on, or else `kColumns`. A whole warp calls this.
template <int kColumns>
JAXFLASH_DEVICE int next_phase(const Mask& mask, const Plan& plan, int b, Interval queries,
                               int least) {
  if (!kIsInvariant || !plan.query_spans) return least == 0 ? 0 : kColumns;
  int found = kColumns;
#pragma unroll 1
  for (int query = queries.begin + lane_index(); query < queries.end; query += kWarpSize) {
    const RowSpan span = plan.span<Side::kQueries>(mask, b, query);
    const int phase = span.origin % kColumns;
    if (!span.columns.empty() && phase >= least) found = smaller(found, phase);
  }
  return __reduce_min_sync(kAllLanes, found);
}

}  // namespace jaxflash::cuda
