// The order in which blocks take their items.
//
// An "item" is a tile of rows of one head, whose results one block owns.
#pragma once

#include "core/call.h"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/kernels/common/tile_coord.cuh"

namespace jaxflash::cuda {

// Whether a first tile may start before row 0. See `Schedule::lead`.
JAXFLASH_INLINE constexpr bool can_lead(int tile_rows) { return tile_rows == 192; }

// Heads come in sections, few enough that the tiles they stream stay in L2.
// Within a section the longest items under a causal mask come first. In the forward pass the last
// sections keep their shortest for a "tail" that they share, so that the grid ends together.
struct Schedule {
  int items;
  int tiles;          // a head
  int heads;          // a batch entry
  int query_heads;    // that one item sums over
  int section_heads;  // counted across the batch
  int tail_heads;
  int* counter;  // for a persistent grid: zero at the start
  // The first tile starts so many rows early. Under a causal mask, a head's one short tile is then
  // the one with the fewest steps. Tiles of 128 rows would lose more by leaving the diagonal.
  int lead = 0;
  // If not zero, so many batch entries take their turns within each head: they share a large bias.
  int sharing_entries = 0;
  // With `kIsInvariant` on Hopper: so many heads share keys and a mask. Where one warp holds all of
  // a sequence's queries, each of a tile's warps takes one of these heads.
  int packed_heads = 1;
  bool descends = false;  // whether tiles of keys take the last queries first

  static constexpr int kTailShare = 4;  // one tile in so many

  JAXFLASH_DEVICE int count(const Plan& plan) const {
    return plan.query_starts ? *plan.ragged_count * heads : items;
  }

  // `locate` for such a schedule, and an item below `count`.
  template <int kRows>
  JAXFLASH_DEVICE TileCoord locate_queries(const Plan& plan, int item) const {
    Schedule actual = *this;
    if (plan.query_starts) actual.tiles = *plan.ragged_count;
    actual.items = count(plan);
    const TileCoord coord = actual.locate<Side::kQueries, kRows>(item);
    if (!plan.query_starts) return coord;
    const RaggedTile tile = plan.ragged_tiles[coord.row / kRows];
    return {tile.b, coord.head, tile.row, 0};
  }

  // Under a mask function every head's first keys go first, since all queries often see those.
  template <Side kSide, int kRows>
  JAXFLASH_DEVICE TileCoord locate(int item) const {
    if constexpr (kHasMaskMod && kSide == Side::kKeys) {
      const int firsts = items / tiles;
      if (item < firsts) return start_of(item, 0);
      Schedule rest = *this;
      rest.items -= firsts;
      --rest.tiles;
      TileCoord coord = rest.locate_in_sections<kSide, kRows>(item - firsts);
      coord.row += kRows;
      return coord;
    } else {
      return locate_in_sections<kSide, kRows>(item);
    }
  }

  // Counts from the end, so that the one section that may be short comes first.
  template <Side kSide, int kRows>
  JAXFLASH_DEVICE TileCoord locate_in_sections(int item) const {
    const unsigned reversed = items - 1 - item;
    const unsigned tail_tiles = reversed < tail_heads * tiles ? tiles / kTailShare : 0;
    const bool in_tail = reversed < tail_heads * tail_tiles;
    const unsigned index = in_tail ? reversed : reversed - tail_heads * tail_tiles;
    const unsigned height = tiles - tail_tiles;
    const unsigned first_head = in_tail ? 0 : index / (section_heads * height) * section_heads;
    const unsigned within = index - first_head * height;
    const unsigned width =
        in_tail ? tail_heads : smaller<unsigned>(section_heads, items / tiles - first_head);
    const unsigned head = first_head + within % width;
    const int rank = within / width + (in_tail ? 0 : tail_tiles);
    const int row = (kSide == Side::kQueries ? rank : tiles - 1 - rank) * kRows;
    return start_of(head, can_lead(kRows) ? row - lead : row);
  }

  // `head` counts across the batch.
  JAXFLASH_DEVICE TileCoord start_of(unsigned head, int row) const {
    const unsigned count = sharing_entries ? sharing_entries : heads;
    const int outer = head / count, inner = head % count;
    return {sharing_entries ? inner : outer, (sharing_entries ? outer : inner) * query_heads, row,
            0};
  }

  // In a persistent grid: how many items have been claimed before this one.
  JAXFLASH_DEVICE int claim() const {
    return uniform(lane_index() == 0 ? atomicAdd(counter, 1) : 0);
  }
};

}  // namespace jaxflash::cuda
