// The float32 buffer in which blocks that own keys add up the query's gradient.
//
// It keeps each run of 16 queries of a head as a warp holds it: [H / 8][lane][4 registers]. So a
// warp's share is one contiguous piece, with no transposing on the way in.
#pragma once

#include "core/call.h"
#include "cuda/sm90/shared_tile.cuh"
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

template <int kWidth>
JAXFLASH_DEVICE float4 piece_of(const Fragment<kWidth>& fragment, int piece) {
  const float* four = fragment.registers + 4 * piece;
  return {four[0], four[1], four[2], four[3]};
}

template <int kWidth>
JAXFLASH_DEVICE void add_directly(const BackwardCall& call, const Fragment<kWidth>& fragment, int b,
                                  int head, int query) {
  float4* const run = accumulator_run(call, b, head, query);
  const int pieces = run ? call.attention.shape.head_size / 8 : 0;
#pragma unroll
  for (int piece = 0; piece < kWidth / 8; ++piece) {
    const float4 x = piece_of(fragment, piece);
    if (piece < pieces) {
      asm volatile("red.relaxed.gpu.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(
                       run + piece * kWarpSize + lane_index()),
                   "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w));
    }
  }
}

// A warp's shared memory, from which the copy engine adds `kRuns` runs while the warp goes on.
template <int kRuns, int kWidth>
class Outbox {
 public:
  // The runs are 64 queries apart.
  JAXFLASH_DEVICE void send(const BackwardCall& call, const Fragment<kWidth> (&fragments)[kRuns],
                            int b, int head, int query) {
    drain();
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
#pragma unroll
      for (int piece = 0; piece < kWidth / 8; ++piece) {
        pieces_[i][piece][lane_index()] = piece_of(fragments[i], piece);
      }
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
    if (elected()) {
      const uint32_t bytes = kWarpRows * call.attention.shape.head_size * sizeof(float);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        if (float4* const run = accumulator_run(call, b, head, query + i * kGroupRows)) {
          ptx::cp_reduce_async_bulk(ptx::space_global, ptx::space_shared, ptx::op_add, &run->x,
                                    &pieces_[i][0][0].x, bytes);
        }
      }
      ptx::cp_async_bulk_commit_group();
    }
    __syncwarp();
  }

  // Waits until the engine has read what was sent.
  JAXFLASH_DEVICE static void drain() {
    ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>{});
    __syncwarp();
  }

 private:
  float4 pieces_[kRuns][kWidth / 8][kWarpSize];
};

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
  return launch(queue, finish_query_gradient<Element, kWidth>, ceil_div<int64_t>(runs, kFinishWarps),
                kFinishWarps * kWarpSize, 0,
                FinishParameters{call, Scalars::of(call.attention), runs});
}

}  // namespace jaxflash::cuda::sm90
