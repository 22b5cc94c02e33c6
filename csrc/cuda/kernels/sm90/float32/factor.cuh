// The descriptors of a factor whose pieces lie in shared memory, a tile for each rank.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"

namespace jaxflash::cuda::sm90::float32 {

// Each product makes its own, and adds constants to the first. The compiler would otherwise keep
// dozens of descriptors from one product to the next, and spill.
template <class Tile>
class Factor {
 public:
  JAXFLASH_DEVICE explicit Factor(const Tile* ranks) {
    const uint64_t first = ranks->along_width(0, 0);
    high_word_ = first >> 32;
    low_word_ = in_uniform_register(static_cast<uint32_t>(first));
  }

  // As `SharedTile`'s.
  JAXFLASH_DEVICE uint64_t along_width(int rank, int index) const {
    return at(rank, index / Tile::kPanelWidth, index % Tile::kPanelWidth * 2);
  }
  JAXFLASH_DEVICE uint64_t along_rows(int rank, int panel, int index) const {
    return at(rank, panel, index * Tile::kRowBytes);
  }

 private:
  JAXFLASH_DEVICE uint64_t at(int rank, int panel, int byte) const {
    const uint32_t offset = rank * sizeof(Tile) + panel * Tile::kPanelBytes + byte;
    return uint64_t{high_word_} << 32 | (low_word_ + offset / 16);
  }

  uint32_t high_word_;
  uint32_t low_word_;
};

}  // namespace jaxflash::cuda::sm90::float32
