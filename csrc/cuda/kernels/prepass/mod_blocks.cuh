// Classes blocks of pairs as empty, full or partial under a mask function.
//
// A warp takes a strip of one head. Its lanes bound the function by interval arithmetic: on runs of
// 32 blocks, then on the blocks of the runs that are left undecided, and then on cells of 16 by 16
// pairs. Only undecided cells have their pairs evaluated, until the block is known to be partial.
#pragma once

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/mod_ranges.cuh"
#include "cuda/kernels/common/plan.cuh"

namespace jaxflash::cuda {

struct ClassifyParameters {
  Mask mask;
  Plan plan;
  int batch;
  int splits;   // among how many a strip's runs are dealt out
  int sharers;  // likewise a run's blocks, so that a strip of a head has the product in warps
};

inline constexpr int kClassifyWarps = 4;

// One strip of one head, as far as the other masks leave it visible.
template <class Machine>
class StripClassifier {
 public:
  static constexpr int kUndecided = kSomeVisible | kSomeHidden;

  JAXFLASH_DEVICE StripClassifier(const Mask& mask, const Plan& plan, int b, int head,
                                  int first_query)
      : mask_(mask),
        shift_(plan.mod_blocks.shift),
        b_(b),
        head_(head),
        first_position_(mask.position(b, 0)),
        queries_{first_query, smaller(first_query + (1 << shift_), mask.queries.length(b))} {
    Interval reach{INT32_MAX, 0};
#pragma unroll 1
    for (int query = queries_.begin + lane_index(); query < queries_.end; query += kWarpSize) {
      reach = hull(plan.span<Side::kQueries, false>(mask, b, query).columns, reach);
    }
    reach_ = {__reduce_min_sync(kAllLanes, reach.begin), __reduce_max_sync(kAllLanes, reach.end)};
  }

  // What intervals say of `count` blocks.
  JAXFLASH_DEVICE int bound_blocks(int first, int count) const {
    return bound(queries_, keys_of(first, count));
  }

  // A block's exact coverage. The whole warp calls this.
  JAXFLASH_DEVICE int examine(int block) const {
    const Interval keys = keys_of(block, 1);
    const int across = ceil_div(keys.end - keys.begin + keys.begin % kCell, kCell);
    const int64_t cells = int64_t{across} * ceil_div(queries_.end - queries_.begin, kCell);
    int found = 0;
#pragma unroll 1
    for (int64_t first = 0; first < cells && found != kUndecided; first += kWarpSize) {
      const int64_t cell = smaller<int64_t>(first + lane_index(), cells - 1);
      const int query = queries_.begin + static_cast<int>(cell / across) * kCell;
      const int key = (keys.begin / kCell + static_cast<int>(cell % across)) * kCell;
      const int own = bound(intersection({query, query + kCell}, queries_),
                            intersection({key, key + kCell}, keys));
      const bool is_open = own == kUndecided && first + lane_index() < cells;
      found |= __reduce_or_sync(kAllLanes, own == kUndecided ? 0 : own);
      for (unsigned left = __ballot_sync(kAllLanes, is_open); left && found != kUndecided;
           left &= left - 1) {
        const int lane = __ffs(left) - 1;
        found |=
            evaluate(__shfl_sync(kAllLanes, query, lane), __shfl_sync(kAllLanes, key, lane), keys);
      }
    }
    return found;
  }

 private:
  static constexpr int kCell = 16;

  JAXFLASH_DEVICE Interval keys_of(int first, int count) const {
    const auto at = [&](int64_t block) {
      return static_cast<int>(smaller<int64_t>(block << shift_, kMaxAxis));
    };
    return intersection({at(first), at(int64_t{first} + count)}, reach_);
  }

  JAXFLASH_DEVICE int bound(Interval queries, Interval keys) const {
    if (keys.empty()) return kSomeHidden;
    return bound_mask<Machine>(
        mask_, {b_, head_, moved_position(first_position_, queries.begin), keys.begin},
        queries.end - queries.begin, keys.end - keys.begin);
  }

  // The cell with this corner.
  JAXFLASH_DEVICE int evaluate(int query, int key, Interval keys) const {
    key = clamped(key + lane_index() % kCell, keys.begin, keys.end - 1);
    int found = 0;
#pragma unroll(kUnrollsMask ? kCell : 1)
    for (int row = 0; row < kCell; row += kWarpSize / kCell) {
      const int own = smaller(query + row + lane_index() / kCell, queries_.end - 1);
      const bool sees = mask_mod(mask_, {b_, head_, moved_position(first_position_, own), key});
      found |= sees ? kSomeVisible : kSomeHidden;
    }
    return __reduce_or_sync(kAllLanes, found);
  }

  const Mask& mask_;
  int shift_;
  int b_;
  int head_;
  int32_t first_position_;
  Interval queries_;
  Interval reach_;
};

// The last sequence that starts at or before a strip.
JAXFLASH_DEVICE int sequence_of_strip(const Plan& plan, int batch, int strip) {
  if (!plan.query_starts) return strip / plan.mod_blocks.height;
  int b = 0;
  for (int end = batch; end - b > 1;) {
    const int middle = b + (end - b) / 2;
    (plan.first_strip(middle) <= strip ? b : end) = middle;
  }
  return b;
}

JAXFLASH_DEVICE void widen(Hull& hull, Interval interval) {
  atomicMax(&hull.before_limit, kMaxAxis - interval.begin);
  atomicMax(&hull.end, interval.end);
}

template <class Machine>
__global__ void __launch_bounds__(kClassifyWarps* kWarpSize)
    classify_kernel(const __grid_constant__ ClassifyParameters parameters,
                    const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  using Classifier = StripClassifier<Machine>;
  const Mask& mask = parameters.mask;
  const Plan& plan = parameters.plan;
  const ModBlocks& blocks = plan.mod_blocks;
  const int splits = parameters.splits;
  const int64_t index = int64_t{blockIdx.x} * kClassifyWarps + warp_index();
  const int64_t warp = index / parameters.sharers;
  const bool is_own = lane_index() % parameters.sharers == index - warp * parameters.sharers;
  const int64_t row = warp / splits;  // of the table
  if (row / blocks.heads >= blocks.strips) return;
  const int strip = static_cast<int>(row / blocks.heads);
  const int b = sequence_of_strip(plan, parameters.batch, strip);
  const int y = strip - plan.first_strip(b);
  const int queries = plan.rows_of(mask, b).count;
  if (y < 0 || queries <= plan.split_queries || y > (queries - 1) >> blocks.shift) return;

  const Classifier classifier(mask, plan, b, static_cast<int>(row % blocks.heads),
                              y << blocks.shift);
  const auto tokens_of = [&](int block) {
    return Interval{block << blocks.shift, ((block + 1) << blocks.shift)};
  };
  const int runs = ceil_div(blocks.width, kWarpSize);
  Interval seen{INT32_MAX, 0};
#pragma unroll 1
  for (int first = static_cast<int>(warp % splits); first < runs; first += splits * kWarpSize) {
    const int of_run =
        classifier.bound_blocks((first + splits * lane_index()) * kWarpSize, kWarpSize);
#pragma unroll 1
    for (int lane = 0; lane < kWarpSize && first + splits * lane < runs; ++lane) {
      const int start = (first + splits * lane) * kWarpSize;
      const int block = start + lane_index();
      int coverage = __shfl_sync(kAllLanes, of_run, lane);
      if (coverage != kSomeHidden) {
        coverage = classifier.bound_blocks(block, 1);
        for (unsigned left = __ballot_sync(kAllLanes, is_own && coverage == Classifier::kUndecided);
             left; left &= left - 1) {
          const int exact = classifier.examine(start + __ffs(left) - 1);
          if (lane_index() == __ffs(left) - 1) coverage = exact;
        }
      }
      if (is_own && block < blocks.width) blocks.coverage[row * blocks.width + block] = coverage;
      if (is_own && coverage & kSomeVisible) {
        seen = hull(tokens_of(block), seen);
        if (blocks.key_hulls)
          widen(blocks.key_hulls[int64_t{b} * blocks.width + block], tokens_of(y));
      }
      __syncwarp();
    }
  }
  seen = {__reduce_min_sync(kAllLanes, seen.begin), __reduce_max_sync(kAllLanes, seen.end)};
  if (lane_index() == 0 && !seen.empty()) widen(blocks.query_hulls[strip], seen);
}

}  // namespace jaxflash::cuda
