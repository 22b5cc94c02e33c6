// A forward kernel's stages of values, and a panel with a column of ones.
//
// The weighted sum reads 8 columns into that panel, and so also gives the sum of the rounded
// weights, for about 2% of the kernel's time. Adding them up in the lanes costs 15%, and by
// `mma.sync`, which waits for `wgmma`, 25%.
#pragma once

#include "cuda/kernels/sm90/wgmma.cuh"

namespace jaxflash::cuda::sm90 {

// Each stage is followed by its own ones, or with `kSharesOnes` all by the same 16 rows. That needs
// values of one panel.
template <class Element, int kStages, int kKeys, int kWidth, int kPanelWidth,
          bool kSharesOnes = false>
class ValueStages {
 public:
  using Tile = SharedTile<kKeys, kWidth, kPanelWidth>;
  using Sums = Fragment<kWidth + 8>;

  // So many consecutive threads call this, before the block's first proxy fence.
  template <int kThreads>
  JAXFLASH_DEVICE void initialize() {
#pragma unroll
    for (int stage = kSharesOnes ? kStages - 1 : 0; stage < kStages; ++stage) {
      auto* const ones = reinterpret_cast<uint4*>(&tile(stage) + 1);
#pragma unroll 1
      for (unsigned i = threadIdx.x % kThreads; i < kOnesBytes / sizeof(uint4); i += kThreads) {
        ones[i] = {kOnes<Element> & 0xFFFF};  // Zeros in the other columns draw less power.
      }
    }
  }

  JAXFLASH_DEVICE Tile& tile(unsigned stage) {
    return *reinterpret_cast<Tile*>(bytes_ + stage * kStride);
  }

  template <int kColumns>
  JAXFLASH_DEVICE void start_sum(Sums& sums, bool accumulate,
                                 PackedFragment<Element, kColumns>& weights, unsigned stage) {
    if constexpr (kSharesOnes) {
      start_weighted_sum(sums, accumulate, weights, tile(stage), bytes_ + kStages * kStride);
    } else {
      start_weighted_sum(sums, accumulate, weights, tile(stage));
    }
  }

  JAXFLASH_DEVICE static Fragment<kWidth> of_values(const Sums& sums) {
    Fragment<kWidth> part;
    part.each([&](float& x, int half, int slot) { x = sums(half, slot); });
    return part;
  }

  JAXFLASH_DEVICE static float of_weights(const Sums& sums, int half) {
    return __shfl_sync(kAllLanes, sums(half, kWidth / 4) + sums(half, kWidth / 4 + 1),
                       lane_index() / 4 * 4);
  }

 private:
  static constexpr int kOnesBytes = (kSharesOnes ? kProductDepth : kKeys) * Tile::kRowBytes;
  static constexpr int kStride = sizeof(Tile) + (kSharesOnes ? 0 : kOnesBytes);

  alignas(Tile) std::byte bytes_[(kStages - 1) * kStride + sizeof(Tile) + kOnesBytes];
};

}  // namespace jaxflash::cuda::sm90
