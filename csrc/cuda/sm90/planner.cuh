// Which tiles a block visits.
//
// A "step" is one tile of columns of an item. One warp, the planner, takes items from the schedule
// and runs ahead of the others, working out which steps see anything and which need masking.
#pragma once

#include "cuda/prepare.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/schedule.cuh"
#include "cuda/tile/plan.cuh"
#include "cuda/tile/visibility.cuh"

namespace jaxflash::cuda::sm90 {

struct Step {
  enum Flag : int {
    kFirst = 1,            // of its item
    kLast = 2,             // of its item
    kPartial = 4,          // some elements may be hidden
    kCompareSegments = 8,  // some of them by segment ids that are not in runs
    kReadMask = 16,        // some of them by the mask array
    kStop = 32,            // no step: the block has no more work
  };

  Place place;  // of the whole tile
  int flags;
};

// Lives in shared memory. The loader may be `kLoaderLead` steps ahead of the oldest step that a
// consumer still reads.
template <Side kSide, int kRows, int kColumns, bool kGeneral, int kLoaderLead>
class Planner {
 public:
  JAXFLASH_DEVICE void initialize() { step_ring_.initialize(1); }

  // The planner's warp. It calls `begin(place)` for each item, well before its first step.
  template <class Begin>
  JAXFLASH_DEVICE void plan(const Mask& mask, const Plan& plan, const Schedule& schedule,
                            Begin begin) {
    unsigned step = 0;
    for (int index = blockIdx.x; index < schedule.items; index = schedule.take_next()) {
      const Place place = schedule.locate<kSide, kRows>(index);
      begin(place);
      const Reach reach = reach_of(mask, plan, place);
      plan_item(mask, plan, reach, place, kSide == Side::kKeys ? schedule.query_heads : 1, step);
    }
    write(step, {{}, Step::kStop});
    step_ring_.publish(step);
  }

  // The loader's warp. It calls `load(step, contents)`, which waits for the step's buffers to come
  // free, and returns the number of steps.
  template <class Load>
  JAXFLASH_DEVICE unsigned follow(Load load) {
    for (unsigned step = 0;; ++step) {
      const int flags = await(step);
      if (flags & Step::kStop) return step;
      load(step, Step{place_of(step), flags});
      if (step >= kLoaderLead) step_ring_.release(step - kLoaderLead);
    }
  }

  // Gives a step's flags, once it is planned.
  JAXFLASH_DEVICE int await(unsigned step) {
    step_ring_.await(step);
    return uniform(steps_[step % kLength].flags);
  }

  // Where a consumer warp's own rows lie in a step.
  JAXFLASH_DEVICE Place place_of(unsigned step, int warp = 0) const {
    Place place = steps_[step % kLength].place;
    place.row += warp * kWarpRows;
    return place;
  }

  // The spans of a consumer warp's rows, which hold for the whole item.
  JAXFLASH_DEVICE WarpSpans spans_of(const Mask& mask, const Plan& plan, unsigned step,
                                     int warp) const {
    return WarpSpans::of<kSide>(mask, plan, place_of(step, warp));
  }

  // What a consumer warp sees in a partial step.
  JAXFLASH_DEVICE FragmentBits<kColumns> visible(const Mask& mask, WarpSpans spans, unsigned step,
                                                 int flags, int warp) const {
    const Place place = place_of(step, warp);
    FragmentBits<kColumns> bits = spans.bits<kColumns>(place.column);
    if (flags & Step::kCompareSegments) compare_segments<kSide>(mask, place, bits);
    if (kGeneral && flags & Step::kReadMask) apply_mask_array<kSide>(mask.array, place, bits);
    __syncwarp();
    return bits;
  }

  // Consumers read the bias and the mask array straight from global memory: this warms L2.
  JAXFLASH_DEVICE static void prefetch_arrays(const Attention& attention, const Step& step) {
    if constexpr (kGeneral) {
      const Place& tile = step.place;
      const auto [queries, keys] = rectangle_of(tile);
      if (attention.score.bias.data) {
        prefetch_pairs(attention.score.bias, size_of(attention.score.bias_dtype), tile.b, tile.head,
                       queries, keys);
      }
      if (step.flags & Step::kReadMask) {
        prefetch_pairs(attention.mask.array, 1, tile.b, tile.head, queries, keys);
      }
    }
  }

 private:
  static constexpr int kLength = 8;
  static_assert(kLength >= kLoaderLead + 2);

  // The columns that an item's rows see, before the mask array.
  struct Reach {
    Interval any;  // of some row
    Interval all;  // of every row, but for holes
    bool has_holes;
  };

  struct Rectangle {
    Interval queries;
    Interval keys;
  };

  JAXFLASH_DEVICE static Rectangle rectangle_of(const Place& tile) {
    const Interval rows{tile.row, tile.row + kRows};
    const Interval columns{tile.column, tile.column + kColumns};
    return kSide == Side::kQueries ? Rectangle{rows, columns} : Rectangle{columns, rows};
  }

  JAXFLASH_DEVICE static Reach reach_of(const Mask& mask, const Plan& plan, const Place& place) {
    Interval any{INT32_MAX, 0};
    Interval all{0, INT32_MAX};
    bool has_holes = false;
#pragma unroll 1
    for (int row = lane_index(); row < kRows; row += kWarpSize) {
      const RowSpan span = plan.span<kSide>(mask, place.b, place.row + row);
      // Queries past the array's end are never written, so they need no masking.
      if (kSide == Side::kQueries && place.row + row >= mask.queries.count) break;
      any = hull(span.columns, any);
      all = intersection(all, span.columns);
      has_holes |= span.has_holes;
    }
    return {{__reduce_min_sync(kAllLanes, any.begin), __reduce_max_sync(kAllLanes, any.end)},
            {__reduce_max_sync(kAllLanes, all.begin), __reduce_min_sync(kAllLanes, all.end)},
            __any_sync(kAllLanes, has_holes) != 0};
  }

  // A tile's flags, or kStop if nothing in it is visible.
  JAXFLASH_DEVICE static int classify(const Mask& mask, const Plan& plan, const Reach& reach,
                                      const Place& tile) {
    const auto [queries, keys] = rectangle_of(tile);
    int flags = reach.all.covers(kSide == Side::kQueries ? keys : queries) ? 0 : Step::kPartial;
    if (reach.has_holes) {
      const int coverage = plan.segment_coverage(mask, tile.b, queries, keys);
      if (!(coverage & kSomeVisible)) return Step::kStop;
      if (coverage & kSomeHidden) flags |= Step::kPartial | Step::kCompareSegments;
    }
    if (kGeneral && mask.array.data) {
      const int coverage = plan.coverage(mask.array, tile.b, tile.head, queries, keys);
      if (!(coverage & kSomeVisible)) return Step::kStop;
      if (coverage & kSomeHidden) flags |= Step::kPartial | Step::kReadMask;
    }
    return flags;
  }

  JAXFLASH_DEVICE void write(unsigned step, const Step& contents) {
    step_ring_.acquire(step);
    if (lane_index() == 0) steps_[step % kLength] = contents;
  }

  // A step is published when the next is found, since only then is it known not to be the last.
  JAXFLASH_DEVICE void plan_item(const Mask& mask, const Plan& plan, const Reach& reach,
                                 Place place, int heads, unsigned& step) {
    // Tiles start where the item's columns do, on a boundary of the query accumulator's runs.
    const int start = reach.any.begin / kWarpRows * kWarpRows;
    const int tiles = ceil_div(reach.any.end - start, kColumns);
    const auto column_of = [&](int index) {
      // Queries take their latest keys first: those often score highest, which settles the softmax.
      if (kSide == Side::kQueries) index = (index == 0 ? tiles : index) - 1;
      return start + index * kColumns;
    };

    int first = Step::kFirst;
    for (int head = 0; head < heads; ++head) {
      Place tile{place.b, place.head + head, place.row};
      for (int index = 0; index < tiles; index += kWarpSize) {
        tile.column = column_of(index + lane_index());  // Each lane classifies one tile.
        const int flags =
            index + lane_index() < tiles ? classify(mask, plan, reach, tile) : Step::kStop;
        for (unsigned left = __ballot_sync(kAllLanes, flags != Step::kStop); left;
             left &= left - 1) {
          const int lane = __ffs(left) - 1;
          if (!first) step_ring_.publish(step++);
          tile.column = column_of(index + lane);
          write(step, {tile, __shfl_sync(kAllLanes, flags, lane) | first});
          first = 0;
        }
      }
    }
    if (first) {  // An item that sees nothing gets one step past the last column, which loads
                  // zeros.
      place.column = round_up(mask.tokens<opposite(kSide)>().count, kWarpRows);
      write(step, {place, Step::kFirst | Step::kPartial});
    }
    if (lane_index() == 0) steps_[step % kLength].flags |= Step::kLast;
    step_ring_.publish(step++);
  }

  Step steps_[kLength];
  Ring<kLength> step_ring_;  // one use a step, which the loader releases for everyone
};

}  // namespace jaxflash::cuda::sm90
