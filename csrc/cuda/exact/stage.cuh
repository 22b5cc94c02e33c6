// How a product's operands reach shared memory, one step ahead of their use.
#pragma once

#include "cuda/exact/memory.cuh"
#include "cuda/exact/tile.cuh"

namespace jaxflash::cuda::exact {

// Starts to copy the slab's first `kTokens` by `kFeatures` into `to[token][feature]`.
template <int kTokens, int kFeatures, class Real, int kPitch>
__device__ __forceinline__ void stage(Real (*to)[kPitch], const Slab<Real>& slab) {
  if (slab.is_aligned) {
    constexpr int kAcross = kFeatures / Vector<Real>::kSize;
    constexpr int kDown = kThreads / kAcross;
    static_assert(kTokens % kDown == 0);
    const int token = threadIdx.x / kAcross;
    const int feature = threadIdx.x % kAcross * Vector<Real>::kSize;
    const Slab<Real> own = slab.from(token, feature);
#pragma unroll
    for (int down = 0; down < kTokens; down += kDown) {
      start_copy<16>(&to[token + down][feature], own.data + down * own.stride,
                     down < own.tokens && own.width > 0);
    }
  } else {
#pragma unroll 1
    for (unsigned index = threadIdx.x; index < kTokens * kFeatures; index += kThreads) {
      const int token = index / kFeatures;
      const int feature = index % kFeatures;
      start_copy<sizeof(Real)>(&to[token][feature], slab.from(token, feature).data,
                               token < slab.tokens && feature < slab.width);
    }
  }
}

// The same into `to[feature][token]`.
template <int kTokens, int kFeatures, class Real, int kPitch>
__device__ __forceinline__ void stage_transposed(Real (*to)[kPitch], const Slab<Real>& slab) {
  // A warp takes eight features of four tokens: whole sectors, and no bank twice.
  constexpr int kAcross = 8;
  constexpr int kDown = kThreads / kAcross;
  static_assert(kTokens % kDown == 0 && kFeatures % kAcross == 0);
  const int token = threadIdx.x / kAcross;
  const int feature = threadIdx.x % kAcross;
  const Slab<Real> own = slab.from(token, feature);
#pragma unroll
  for (int down = 0; down < kTokens; down += kDown) {
#pragma unroll
    for (int across = 0; across < kFeatures; across += kAcross) {
      start_copy<sizeof(Real)>(&to[feature + across][token + down],
                               own.data + down * own.stride + across,
                               down < own.tokens && across < own.width);
    }
  }
}

// Runs a product whose sums have `terms` terms. `fill(stage, first)` starts the copies of the step
// that begins at term `first`, and `use(stage, first)` computes it. Before either, it synchronises
// the block.
template <class Stage, class Fill, class Use>
__device__ __forceinline__ void pipeline(Stage (&stages)[2], int terms, Fill fill, Use use) {
  int filling = 0;
#pragma unroll 1
  for (int first = -kDepth; first < terms; first += kDepth, filling ^= 1) {
    finish_copies();
    // One stage is now full, and every thread has left the other. The first time round, this
    // protects the last product's stages, and publishes scores that were just written.
    __syncthreads();
    if (first + kDepth < terms) fill(stages[filling], first + kDepth);
    if (first >= 0) use(stages[filling ^ 1], first);
  }
}

}  // namespace jaxflash::cuda::exact
