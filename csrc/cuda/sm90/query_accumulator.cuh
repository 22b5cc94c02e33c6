// The float32 buffer in which blocks that own keys add up the query's gradient.
//
// It keeps each run of 16 queries of a head as a warp holds it: [H / 8][lane][4 registers]. So a
// warp's share is one contiguous piece, with no transposing on the way in.
#pragma once

#include "core/call.h"
#include "cuda/sm90/outbox.cuh"
#include "cuda/tile/logits.cuh"

namespace jaxflash::cuda::sm90 {

// Null for a run past the last query.
JAXFLASH_DEVICE float4* accumulator_run(const BackwardCall& call, int b, int head, int query) {
  const Shape& shape = call.attention.shape;
  if (query >= shape.queries) return nullptr;
  const int64_t row =
      (int64_t{b} * shape.heads + head) * round_up(shape.queries, kWarpRows) + query;
  return static_cast<float4*>(call.query_accumulator) + row * (shape.head_size / 4);
}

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

struct FinishParameters {
  BackwardCall call;
  Scalars scalars;
  int64_t runs;
};

inline constexpr int kFinishWarps = 8;

// Scales and rounds the sums. Each warp takes one run.
template <class Element, int kWidth>
__global__ void __launch_bounds__(kFinishWarps* kWarpSize)
    finish_query_gradient(const __grid_constant__ FinishParameters parameters) {
  const BackwardCall& call = parameters.call;
  const Shape& shape = call.attention.shape;
  const int64_t index = int64_t{blockIdx.x} * kFinishWarps + threadIdx.x / kWarpSize;
  if (index >= parameters.runs) return;
  const int runs = ceil_div(shape.queries, kWarpRows);
  const int query = static_cast<int>(index % runs) * kWarpRows;
  const int head = static_cast<int>(index / runs % shape.heads);
  const int b = static_cast<int>(index / runs / shape.heads);

  const float4* const run = accumulator_run(call, b, head, query);
  Fragment<kWidth> sums;
#pragma unroll
  for (int piece = 0; piece < kWidth / 8; ++piece) {
    const bool inside = piece < shape.head_size / 8;
    const float4 x = inside ? __ldcs(run + piece * kWarpSize + lane_index()) : float4{};
    float* const four = sums.registers + 4 * piece;
    four[0] = x.x, four[1] = x.y, four[2] = x.z, four[3] = x.w;
  }
  const float scale = parameters.scalars.scale_of(call.attention.score, b);
  store_rows<Element>(sums, {scale, scale}, call.query_gradient, b, head, query);
}

template <class Element, int kWidth>
Status launch_finish(const BackwardCall& call, const Queue& queue) {
  const Shape& shape = call.attention.shape;
  const int64_t runs = int64_t{shape.batch} * shape.heads * ceil_div(shape.queries, kWarpRows);
  return launch(queue, finish_query_gradient<Element, kWidth>,
                ceil_div<int64_t>(runs, kFinishWarps), kFinishWarps * kWarpSize, 0,
                FinishParameters{call, Scalars::of(call.attention), runs});
}

}  // namespace jaxflash::cuda::sm90
