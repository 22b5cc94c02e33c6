// Kernels that fill an array with constants.
#pragma once

#include <cmath>

#include "core/call.h"
#include "cuda/kernels/common/dependent_launch.cuh"

namespace jaxflash::cuda {

inline constexpr int kFillThreads = 256;

struct Words {
  uint32_t* data;
  size_t count;
};

static __global__ void fill_kernel(const __grid_constant__ Words words,
                                   const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  const size_t stride = size_t{gridDim.x} * kFillThreads;
  for (size_t i = blockIdx.x * kFillThreads + threadIdx.x; i < words.count; i += stride) {
    words.data[i] = 0;
  }
}

// For a call with no keys.
template <class Real>
__global__ void fill_lse(const __grid_constant__ ForwardCall call, const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  const Shape& shape = call.attention.shape;
  const int64_t row = int64_t{blockIdx.x} * kFillThreads + threadIdx.x;
  if (row >= shape.rows()) return;
  const Real* const sinks = static_cast<const Real*>(call.attention.score.sinks);
  static_cast<Real*>(call.lse)[row] = sinks ? sinks[row / shape.queries] : -INFINITY;
  if (call.max_logits) static_cast<Real*>(call.max_logits)[row] = -INFINITY;
}

}  // namespace jaxflash::cuda
