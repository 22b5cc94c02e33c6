// Which tiles a block visits, and in what order.
//
// An "item" is a tile of rows of one head, whose results one block owns. A "step" is one tile of
// columns of an item. The grid is persistent: each block's producer warp takes items as it goes,
// and tells the other warps about each step through shared memory.
#pragma once

#include "core/call.h"
#include "cuda/prepare.h"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/pairs.cuh"

namespace jaxflash::cuda::sm90 {

struct Step {
  enum Flag : int {
    kFirst = 1,         // of its item
    kLast = 2,          // of its item
    kPartial = 4,       // some elements may be hidden
    kReadMask = 8,      // some of them by the mask array
    kLargeLogits = 16,  // see kLargestFusedExponent
    kStop = 32,         // no step: the block has no more work
  };

  Place place;  // of the whole tile
  int flags;
};

// The order of items. Heads come in sections, few enough that the tiles they stream stay in L2.
// Within a section the longest items under a causal mask come first, so the grid ends together.
struct Schedule {
  int items;
  int tiles;          // a head
  int heads;          // a batch entry
  int query_heads;    // that one item sums over
  int section_heads;  // counted across the batch
  int* counter;       // zero at the start

  static Status make(const Attention& attention, int rows, int tile_rows, int heads,
                     const Device& device, int* counter, Schedule& schedule) {
    const Shape& shape = attention.shape;
    const int tiles = ceil_div(rows, tile_rows);
    const int64_t all_heads = int64_t{shape.batch} * heads;
    if (all_heads > kMaxAxis / tiles) {
      return unsupported(all_heads, " heads of ", tiles, " tiles are too many; split the batch");
    }
    const bool uneven = attention.mask.window_right < kOpenWindow || attention.mask.array.data;
    const int64_t wanted = uneven ? ceil_div(2 * device.multiprocessors, tiles) : 1;
    const int64_t sharing = heads / shape.key_heads;
    schedule = {static_cast<int>(all_heads * tiles),
                tiles,
                heads,
                shape.heads / heads,
                static_cast<int>(smaller(round_up(wanted, sharing), all_heads)),
                counter};
    return {};
  }

  int blocks(const Device& device) const { return smaller(items, device.multiprocessors); }

  // Counts from the end, so that the one section that may be short comes first.
  template <Side kSide, int kRows>
  JAXFLASH_DEVICE Place locate(int item) const {
    const unsigned reversed = items - 1 - item;
    const unsigned first_head = reversed / (section_heads * tiles) * section_heads;
    const unsigned within = reversed - first_head * tiles;
    const unsigned width = smaller<unsigned>(section_heads, items / tiles - first_head);
    const unsigned head = first_head + within % width;
    const int rank = within / width;
    return {static_cast<int>(head / heads), static_cast<int>(head % heads) * query_heads,
            (kSide == Side::kQueries ? rank : tiles - 1 - rank) * kRows, 0};
  }

  JAXFLASH_DEVICE int take_next() const {
    return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0) + gridDim.x;
  }
};

// The columns that an item's rows see, before the mask array.
struct Reach {
  Interval any;  // of some row
  Interval all;  // of every row, but for holes
  bool has_holes;
};

template <Side kSide, int kRows>
JAXFLASH_DEVICE Reach reach_of(const Mask& mask, const Plan& plan, const Place& item) {
  Interval any{INT32_MAX, 0};
  Interval all{0, INT32_MAX};
  bool has_holes = false;
#pragma unroll 1
  for (int row = 0; row < kRows; row += kWarpSize) {
    const RowSpan span = plan.span<kSide>(mask, item.b, item.row + row + lane_index());
    any = hull(span.columns, any);
    all = intersection(all, span.columns);
    has_holes |= span.has_holes;
  }
  return {{__reduce_min_sync(kAllLanes, any.begin), __reduce_max_sync(kAllLanes, any.end)},
          {__reduce_max_sync(kAllLanes, all.begin), __reduce_min_sync(kAllLanes, all.end)},
          __any_sync(kAllLanes, has_holes) != 0};
}

struct Rectangle {
  Interval queries;
  Interval keys;

  template <Side kSide, int kRows, int kColumns>
  JAXFLASH_DEVICE static Rectangle of(const Place& tile) {
    const Interval rows{tile.row, tile.row + kRows};
    const Interval columns{tile.column, tile.column + kColumns};
    return kSide == Side::kQueries ? Rectangle{rows, columns} : Rectangle{columns, rows};
  }
};

// A tile's flags, or kStop if nothing in it is visible.
template <Side kSide, int kRows, int kColumns, bool kGeneral>
JAXFLASH_DEVICE int classify(const Mask& mask, const Plan& plan, const Reach& reach,
                             const Place& tile) {
  if (tile.column >= reach.any.end) return Step::kStop;
  const auto [queries, keys] = Rectangle::of<kSide, kRows, kColumns>(tile);
  int flags = reach.all.covers(kSide == Side::kQueries ? keys : queries) ? 0 : Step::kPartial;
  if (reach.has_holes) {
    const int coverage = plan.segment_coverage(mask, tile.b, queries, keys);
    if (!(coverage & kSomeVisible)) return Step::kStop;
    if (coverage & kSomeHidden) flags |= Step::kPartial;
  }
  if (kGeneral && mask.array.data) {
    const int coverage = plan.coverage(mask.array, tile.b, tile.head, queries, keys);
    if (!(coverage & kSomeVisible)) return Step::kStop;
    if (coverage & kSomeHidden) flags |= Step::kPartial | Step::kReadMask;
  }
  return flags;
}

// Consumers read the bias and the mask array straight from global memory, when they need them.
template <Side kSide, int kRows, int kColumns>
JAXFLASH_DEVICE void prefetch_arrays(const Attention& attention, const Step& step) {
  const Place& tile = step.place;
  const auto [queries, keys] = Rectangle::of<kSide, kRows, kColumns>(tile);
  if (attention.score.bias.data) {
    prefetch_pairs(attention.score.bias, size_of(attention.score.bias_dtype), tile.b, tile.head,
                   queries, keys);
  }
  if (step.flags & Step::kReadMask) {
    prefetch_pairs(attention.mask.array, 1, tile.b, tile.head, queries, keys);
  }
}

// Calls `begin(place)` for each of this block's items and `emit(step)` for each step, in every lane
// of one warp. An item that sees nothing gets one step past the last column, which loads zeros.
template <Side kSide, int kRows, int kColumns, bool kGeneral, class Begin, class Emit>
JAXFLASH_DEVICE void for_each_step(const Mask& mask, const Plan& plan, const Schedule& schedule,
                                   Begin begin, Emit emit) {
  for (int item = blockIdx.x; item < schedule.items; item = schedule.take_next()) {
    Place place = schedule.locate<kSide, kRows>(item);
    begin(place);
    const Reach reach = reach_of<kSide, kRows>(mask, plan, place);

    // A step waits here until the next one is found, to learn whether it is the last.
    const int nowhere = round_up(mask.tokens<opposite(kSide)>().count, kWarpRows);
    Step held{{place.b, place.head, place.row, nowhere}, Step::kFirst | Step::kPartial};
    const int end_head = place.head + (kSide == Side::kKeys ? schedule.query_heads : 1);
    for (; place.head < end_head; ++place.head) {
      // Tiles start where the item's columns do, on a boundary of the query accumulator's rows.
      for (int first = reach.any.begin / kWarpRows * kWarpRows; first < reach.any.end;
           first += kWarpSize * kColumns) {
        place.column = first + lane_index() * kColumns;  // Each lane classifies one tile.
        const int flags = classify<kSide, kRows, kColumns, kGeneral>(mask, plan, reach, place);
        for (unsigned left = __ballot_sync(kAllLanes, flags != Step::kStop); left; left &= left - 1) {
          const int lane = __ffs(left) - 1;
          const bool is_first = held.place.column == nowhere;
          if (!is_first) emit(held);
          held.place.head = place.head;
          held.place.column = first + lane * kColumns;
          held.flags = __shfl_sync(kAllLanes, flags, lane) | (is_first ? Step::kFirst : 0);
        }
      }
    }
    held.flags |= Step::kLast;
    emit(held);
  }
}

}  // namespace jaxflash::cuda::sm90
