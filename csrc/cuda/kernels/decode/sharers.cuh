// The warps of one worker, where a head is too wide for one warp's registers.
//
// Each has `kWidth` columns of the queries, the keys and the values, and streams them by itself.
// They add up their dot products in each step, and then all take the same softmax.
#pragma once

#include "cuda/kernels/sm80/shared_scores.cuh"

namespace jaxflash::cuda::decode {

// They are a whole block.
template <int kCount, int kWidth, int kKeys>
class Sharers {
 public:
  JAXFLASH_DEVICE static int first_column() { return threadIdx.x / kWarpSize * kWidth; }

  // In one order, so that all get the same bits.
  JAXFLASH_DEVICE void add_up(Fragment<kKeys>& scores) {
    __syncthreads();  // Every warp has read the last step's parts.
    parts_.store(scores, threadIdx.x / kWarpSize * kWarpRows, 0);
    __syncthreads();
    parts_.load(scores, 0, 0);
#pragma unroll
    for (int warp = 1; warp < kCount; ++warp) {
      Fragment<kKeys> part;
      parts_.load(part, warp * kWarpRows, 0);
      scores.each([&](float& x, int half, int slot) { x += part(half, slot); });
    }
  }

 private:
  sm80::SharedScores<kCount * kWarpRows, kKeys> parts_;
};

template <int kWidth, int kKeys>
class Sharers<1, kWidth, kKeys> {
 public:
  JAXFLASH_DEVICE static int first_column() { return 0; }
  JAXFLASH_DEVICE void add_up(Fragment<kKeys>&) {}
};

}  // namespace jaxflash::cuda::decode
