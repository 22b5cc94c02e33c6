// The first kernel of a call with functions.
#pragma once

#include "core/program.h"
#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/plan.cuh"

namespace jaxflash::cuda {

struct CapturesParameters {
  Capture captures[Mods::kMaxCaptures];
  Capture* table;
  Hull* hulls;
  int64_t hull_count;
};

inline constexpr int kCapturesThreads = 256;

// Copies the captures' table to the workspace, since it would triple other kernels' parameters, and
// zeroes the hulls.
static __global__ void __launch_bounds__(kCapturesThreads)
    captures_kernel(const __grid_constant__ CapturesParameters parameters,
                    const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  const int64_t index = int64_t{blockIdx.x} * kCapturesThreads + threadIdx.x;
  if (index < Mods::kMaxCaptures) parameters.table[index] = parameters.captures[index];
  if (index < parameters.hull_count) parameters.hulls[index] = {};
}

}  // namespace jaxflash::cuda
