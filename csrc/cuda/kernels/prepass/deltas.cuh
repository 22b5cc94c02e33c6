// The backward pass's prepass: each query's `delta`, as core/call.h defines it.
#pragma once

#include "core/call.h"
#include "core/remainder.h"
#include "cuda/kernels/prepass/counters.cuh"
#include "cuda/kernels/tile/remainders.cuh"

namespace jaxflash::cuda {

struct DeltaParameters {
  BackwardCall call;
  void* delta;
  int* counters;
  int* progress;  // see DqOrder
  int64_t progress_count;
  int64_t rows;
  int64_t accumulator_fours;
  int64_t block_fours;  // how many of those each block zeroes
};

// A team of 8 lanes reads 4 rows of the output together, and 4 of its lanes then finish one each.
constexpr int kDeltaThreads = 256;
constexpr int kTeamLanes = 8;
constexpr int kTeamRows = 4;
constexpr int kBlockTeams = kDeltaThreads / kTeamLanes;

// Also zeroes the counters, the progress and the query accumulator, which saves launches.
template <class Element, class Real, int kPacket>
__global__ void __launch_bounds__(kDeltaThreads)
    find_deltas(const __grid_constant__ DeltaParameters parameters, const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  using Elements = Packet<Element, kPacket>;
  using Remainders = Packet<int8_t, kPacket>;
  zero_counters(parameters.counters);
  const BackwardCall& call = parameters.call;
  const Shape& shape = call.attention.shape;
  const int member = threadIdx.x % kTeamLanes;
  const int64_t first = int64_t{blockIdx.x} * kBlockTeams * kTeamRows + threadIdx.x / kTeamLanes;
  const int packets = shape.value_size / kPacket;

  Real sums[kTeamRows] = {};
  for (int packet = member; packet < packets; packet += kTeamLanes) {
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const int64_t offset =
          smaller(first + i * kBlockTeams, parameters.rows - 1) * packets + packet;
      const Elements output = static_cast<const Elements*>(call.output.data)[offset];
      const Elements cotangent = static_cast<const Elements*>(call.output_cotangent.data)[offset];
      Remainders remainders{};
      if (sizeof(Element) == 2 && call.output_remainder.data) {
        remainders = static_cast<const Remainders*>(call.output_remainder.data)[offset];
      }
#pragma unroll
      for (int j = 0; j < kPacket; ++j) {
        auto value = static_cast<Real>(output.elements[j]);
        if constexpr (sizeof(Element) == 2) {
          value = with_remainder(value, remainders.elements[j], kRemainderShift<Element>);
        }
        sums[i] += value * static_cast<Real>(cotangent.elements[j]);
      }
    }
  }
  const int64_t end =
      smaller((blockIdx.x + 1) * parameters.block_fours, parameters.accumulator_fours);
  for (int64_t i = blockIdx.x * parameters.block_fours + threadIdx.x; i < end; i += kDeltaThreads) {
    static_cast<float4*>(call.query_accumulator)[i] = {};
  }
  for (int64_t i = int64_t{blockIdx.x} * kDeltaThreads + threadIdx.x; i < parameters.progress_count;
       i += int64_t{gridDim.x} * kDeltaThreads) {
    parameters.progress[i] = 0;
  }

  Real delta = 0;
#pragma unroll
  for (int i = 0; i < kTeamRows; ++i) {
    for (int distance = 1; distance < kTeamLanes; distance *= 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    if (member == i) delta = sums[i];
  }

  const int64_t row = first + member * kBlockTeams;
  if (member >= kTeamRows || row >= parameters.rows) return;
  const int64_t token = row / shape.heads;
  const int b = static_cast<int>(token / shape.queries);
  const int query = static_cast<int>(token - int64_t{b} * shape.queries);
  const int64_t offset = shape.row_offset(b, static_cast<int>(row - token * shape.heads), query);
  if (call.lse_cotangent) delta -= static_cast<const Real*>(call.lse_cotangent)[offset];
  const bool idle = query >= call.attention.mask.queries.length(b) ||
                    static_cast<const Real*>(call.lse)[offset] == -INFINITY;
  static_cast<Real*>(parameters.delta)[offset] = idle ? 0 : delta;
}

}  // namespace jaxflash::cuda
