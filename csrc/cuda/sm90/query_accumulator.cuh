// How Hopper adds to the query accumulator.
#pragma once

#include "cuda/sm90/outbox.cuh"
#include "cuda/tile/accumulator.cuh"

namespace jaxflash::cuda::sm90 {

// Has the copy engine add a warp's fragments to `runs`.
template <int kRuns, int kWidth, int kBytes>
JAXFLASH_DEVICE void add_to_runs(Outbox<kBytes>& outbox, const Fragment<kWidth> (&fragments)[kRuns],
                                 float4* const (&runs)[kRuns], int head_size) {
  auto& pieces = outbox.template as<float4[kRuns][kWidth / 8][kWarpSize]>();
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
#pragma unroll
    for (int piece = 0; piece < kWidth / 8; ++piece) {
      const float* four = fragments[i].registers + 4 * piece;
      pieces[i][piece][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
  }
  outbox.post([&] {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if (!runs[i]) continue;
      ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, &runs[i]->x,
                                &pieces[i][0][0].x, kWarpRows * head_size * sizeof(float));
    }
  });
}

}  // namespace jaxflash::cuda::sm90
