// The order in which blocks take their items.
//
// An "item" is a tile of rows of one head, whose results one block owns.
#pragma once

#include "core/call.h"
#include "cuda/runtime.h"
#include "cuda/tile/fragment.cuh"

namespace jaxflash::cuda {

// Heads come in sections, few enough that the tiles they stream stay in L2.
// Within a section the longest items under a causal mask come first, so the grid ends together.
struct Schedule {
  int items;
  int tiles;          // a head
  int heads;          // a batch entry
  int query_heads;    // that one item sums over
  int section_heads;  // counted across the batch
  int* counter;       // for a persistent grid: zero at the start

  static Status make(const Attention& attention, int rows, int tile_rows, int heads,
                     const Device& device, int* counter, Schedule& schedule) {
    const Shape& shape = attention.shape;
    const int tiles = ceil_div(rows, tile_rows);
    const int64_t all_heads = int64_t{shape.batch} * heads;
    if (all_heads > kMaxAxis / tiles) {
      return unsupported(all_heads, " heads of ", tiles, " tiles are too many; split the batch");
    }
    const Mask& mask = attention.mask;
    const bool uneven = mask.window_right < kOpenWindow || mask.windows || mask.array.data;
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

  // A persistent grid's size, and its blocks' items after the first.
  int blocks(const Device& device) const { return smaller(items, device.multiprocessors); }
  JAXFLASH_DEVICE int take_next() const {
    return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0) + gridDim.x;
  }
};

}  // namespace jaxflash::cuda
