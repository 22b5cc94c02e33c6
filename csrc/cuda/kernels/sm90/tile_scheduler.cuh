// Which tiles a block visits.
//
// One warp takes items from the schedule and runs ahead of the others, working out
// which steps see anything and which need masking.
#pragma once

#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/sm90/pipeline.cuh"
#include "cuda/kernels/sm90/tensor_map.h"
#include "cuda/kernels/tile/item_tiles.cuh"

namespace jaxflash::cuda::sm90 {

// Lives in shared memory. The loader may be `kLoaderLead` steps ahead of the oldest step that a
// consumer still reads.
template <Side kSide, int kRows, int kColumns, int kAlignment, bool kGeneral, bool kPaged,
          int kLoaderLead>
class TileScheduler {
 public:
  JAXFLASH_DEVICE void initialize() { pipeline_.initialize(1); }

  // The scheduler's warp. It calls `begin(coord)` for each item, well before its first step.
  template <class Begin>
  JAXFLASH_DEVICE void run(const Mask& mask, const Plan& plan, const Schedule& schedule,
                           Begin begin) {
    unsigned step = 0;
    // Blocks that own keys may wait for earlier items, which must not be those of absent blocks.
    const int unclaimed = kSide == Side::kKeys ? 0 : gridDim.x;
    for (int index = kSide == Side::kKeys ? schedule.claim() : blockIdx.x;
         index < (kPaged ? schedule.count(plan) : schedule.items);
         index = schedule.claim() + unclaimed) {
      const TileCoord coord = kPaged ? schedule.locate_queries<kRows>(plan, index)
                                     : schedule.locate<kSide, kRows>(index);
      begin(coord);
      Reach reach = Tiles::reach_of(mask, plan, coord);
      // A tile starts with a box of its own.
      if (kPaged && plan.pages.tables) reach.any.begin &= -page_box_rows(plan.pages, kColumns);
      schedule_item(mask, plan, reach, coord, kSide == Side::kKeys ? schedule.query_heads : 1,
                    step);
    }
    write(step, {{}, Step::kStop});
    pipeline_.producer_commit(step);
  }

  // The loader's warp. It calls `load(step, contents)`, which waits for the step's buffers to come
  // free, and returns the number of steps.
  template <class Load>
  JAXFLASH_DEVICE unsigned follow(Load load) {
    for (unsigned step = 0;; ++step) {
      const int flags = wait(step);
      if (flags & Step::kStop) return step;
      load(step, Step{coord_of(step), flags});
      if (step >= kLoaderLead) pipeline_.consumer_release(step - kLoaderLead);
    }
  }

  // Gives a step's flags, once it is scheduled.
  JAXFLASH_DEVICE int wait(unsigned step) {
    pipeline_.consumer_wait(step);
    return uniform(steps_[step % kLength].flags);
  }

  // For the loader, before it commits a step.
  JAXFLASH_DEVICE void add_flag(unsigned step, int flag) {
    if (lane_index() == 0) steps_[step % kLength].flags |= flag;
  }

  // For a step that the loader has committed.
  JAXFLASH_DEVICE int flags_of(unsigned step) const { return steps_[step % kLength].flags; }

  JAXFLASH_DEVICE TileCoord coord_of(unsigned step) const { return steps_[step % kLength].coord; }
  JAXFLASH_DEVICE TileCoord coord_of(unsigned step, int warp) const {
    return of_warp(coord_of(step), warp);
  }

  // Where a consumer warp's own rows lie in a tile. Those before the first row count as lying after
  // the last, where nothing is read or written.
  JAXFLASH_DEVICE static TileCoord of_warp(TileCoord coord, int warp) {
    coord.row += warp * kWarpRows;
    if (can_lead(kRows) && coord.row < 0) coord.row += kMaxAxis + 1;
    return coord;
  }

  // The spans of a consumer warp's rows, which hold for the whole item.
  JAXFLASH_DEVICE WarpSpans spans_of(const Mask& mask, const Plan& plan, unsigned step,
                                     int warp) const {
    return WarpSpans::of<kSide>(mask, plan, coord_of(step, warp));
  }

  // What a consumer warp sees in a partial step.
  JAXFLASH_DEVICE FragmentBits<kColumns> visible(const Mask& mask, const Plan& plan,
                                                 WarpSpans spans, unsigned step, int flags,
                                                 int warp) const {
    return visible_in<kSide, kColumns, kGeneral, kPaged>(mask, plan, spans, coord_of(step, warp),
                                                         flags);
  }

  // Consumers read the bias and the mask array straight from global memory: this warms L2.
  JAXFLASH_DEVICE static void prefetch_arrays(const Attention& attention, const Step& step) {
    if constexpr (kGeneral) {
      const TileCoord& tile = step.coord;
      const auto [queries, keys] = Tiles::rectangle_of(tile);
      if (kPossibleOptions & kBias && attention.score.bias.data) {
        prefetch_bias_tile(attention.score.bias, size_of(attention.score.bias_dtype), tile.b,
                           tile.head, queries, keys);
      }
      if (step.flags & Step::kReadMask) {
        prefetch_bias_tile(attention.mask.array, 1, tile.b, tile.head, queries, keys);
      }
    }
  }

 private:
  using Tiles = ItemTiles<kSide, kRows, kColumns, kGeneral, kPaged>;
  static constexpr int kLength = 8;
  static_assert(kLength >= kLoaderLead + 2);

  JAXFLASH_DEVICE void write(unsigned step, const Step& contents) {
    pipeline_.producer_acquire(step);
    if (lane_index() == 0) steps_[step % kLength] = contents;
  }

  // A step is committed when the next is found, since only then is it known not to be the last.
  JAXFLASH_DEVICE void schedule_item(const Mask& mask, const Plan& plan, const Reach& reach,
                                     TileCoord coord, int heads, unsigned& step) {
    const Tiles tiles(plan, reach, kAlignment);
    const auto column_of = [&](int index) {  // See dq_turns.cuh.
      return tiles.column_of(kSide == Side::kKeys ? tiles.count() - 1 - index : index);
    };
    int first = Step::kFirst;
    for (int head = 0; head < heads; ++head) {
      TileCoord tile{coord.b, coord.head + head, coord.row};
      for (int index = 0; index < tiles.count(); index += kWarpSize) {
        tile.column = column_of(index + lane_index());  // Each lane classifies one tile.
        const int flags = index + lane_index() < tiles.count()
                              ? Tiles::classify(mask, plan, reach, tile)
                              : Step::kStop;
        for (unsigned left = __ballot_sync(kAllLanes, flags != Step::kStop); left;
             left &= left - 1) {
          const int lane = __ffs(left) - 1;
          if (!first) pipeline_.producer_commit(step++);
          tile.column = column_of(index + lane);
          write(step, {tile, __shfl_sync(kAllLanes, flags, lane) | first});
          first = 0;
        }
      }
    }
    // An item that sees nothing gets one step past the last column, which loads zeros.
    if (first) {
      coord.column = round_up(mask.tokens<opposite(kSide)>().count, kPaged ? 256 : kWarpRows);
      write(step, {coord, Step::kFirst | Step::kPartial});
    }
    if (lane_index() == 0) steps_[step % kLength].flags |= Step::kLast;
    pipeline_.producer_commit(step++);
  }

  Step steps_[kLength];
  Pipeline<kLength> pipeline_;  // one use a step, which the loader releases for everyone
};

}  // namespace jaxflash::cuda::sm90
