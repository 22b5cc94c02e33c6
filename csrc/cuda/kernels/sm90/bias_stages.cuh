// A bias that TMA brings to shared memory, ahead of the steps that add it.
//
// From global memory each step would wait for L2, and then sort the elements among its lanes.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"
#include "cuda/kernels/tile/logits.cuh"

namespace jaxflash::cuda::sm90 {

// TMA needs rows that are a multiple of 16 bytes.
JAXFLASH_INLINE bool can_stage_bias(const Attention& attention) {
  const Score& score = attention.score;
  return score.bias.data && size_of(score.bias_dtype) == 2 && score.bias.keys % 8 == 0;
}

struct BiasSource {
  TensorMap map;   // Each plane is a sequence of queries, with one head as wide as the keys.
  bool is_staged;  // whether there is a map
  int query_mask;  // of an index's bits: none if all queries share one row, which is then the box
  int box_rows;

  template <class Config>
  JAXFLASH_DEVICE bool serves() const {
    return Config::kOptions == kBias ||
           (Config::kStagesBias && kPossibleOptions & kBias && is_staged);
  }
};

// For a block of `kGroups` warpgroups, whose rows are `kSide`.
template <class Element, Side kSide, int kGroups, int kColumns, int kStages>
class BiasStages {
  static constexpr bool kRowsAreQueries = kSide == Side::kQueries;
  static constexpr int kQueries = kRowsAreQueries ? kGroupRows : kColumns;
  static constexpr int kKeys = kRowsAreQueries ? kColumns : kGroupRows;

 public:
  using Tile = SharedTile<kQueries, kKeys>;  // a warpgroup's part of a step

  JAXFLASH_DEVICE static int bytes_of(const BiasSource& source) {
    return source.box_rows * kKeys * sizeof(Element);
  }

  // One thread calls this. `coord` is that of the group's first warp.
  JAXFLASH_DEVICE void load(const BiasSource& source, const BiasView& bias, const TileCoord& coord,
                            int group, unsigned step, uint64_t* barrier) {
    const SequenceOrigin plane{0, static_cast<int>(bias.plane_index(coord.b, coord.head))};
    const int query = kRowsAreQueries ? coord.row : coord.column;
    const int key = kRowsAreQueries ? coord.column : coord.row;
    tiles_[group][step % kStages].load(source.map, {plane, 0, query & source.query_mask}, barrier,
                                       0, key);
  }

  // Calls `visit(element, half, slot)` for a consumer warp's part, unrolled.
  JAXFLASH_DEVICE void read(const BiasSource& source, int warp, unsigned step, auto visit) const {
    const Tile& tile = tiles_[warp / kGroupWarps][step % kStages];
    const unsigned first = warp % kGroupWarps * kWarpRows;
    const unsigned lane = lane_index();
    const unsigned mask = source.query_mask;
    const uint32_t start =
        kRowsAreQueries ? tile.address((first + lane % 16) & mask, lane / 16 * 8)
                        : tile.address((lane / 16 * 8 + lane % 8) & mask, first + lane / 8 % 2 * 8);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t words[4];
      if constexpr (kRowsAreQueries) {
        load_matrices(Tile::moved(start, 0, column), words);
      } else {
        load_transposed_matrices(start + (column * Tile::kRowBytes & mask), words);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto& pair = reinterpret_cast<const Packet<Element, 2>&>(words[i]);
        visit(pair.elements[0], i % 2, column / 4 + i / 2 * 2);
        visit(pair.elements[1], i % 2, column / 4 + i / 2 * 2 + 1);
      }
    }
  }

 private:
  Tile tiles_[kGroups][kStages];
};

}  // namespace jaxflash::cuda::sm90
