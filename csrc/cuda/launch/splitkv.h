// What decode.cu must know of a split-KV kernel.
#pragma once

#include <functional>

#include "cuda/kernels/common/head_dims.h"
#include "cuda/kernels/decode/parameters.h"
#include "cuda/launch/runtime.h"

namespace jaxflash::cuda::decode {

struct SplitKvKernel {
  std::function<Status(const Parameters&, const Queue&)> launch;
  int tile_rows;
  int workers;     // of a block
  int blocks = 1;  // that a multiprocessor holds at once
  // So many consecutive workers must have the same keys, which they load together.
  int joint_tiles = 1;
  int least_unit_shift = 5;
  int most_splits = 1;  // warps that may share a worker's keys, each of which counts in `workers`
  int few_keys = 0;     // Up to so many for each warp, a multiprocessor gets only one block.
};

// For blocks of `workers` workers, with `sharers` warps to each.
inline SplitKvKernel splitkv_of(Launchable<Parameters> function, int tile_rows, int workers,
                                int sharers, int shared_bytes, const Device& device) {
  constexpr int kMostBlocks = 2;  // on a multiprocessor
  const auto start = [=](const Parameters& parameters, const Queue& queue) {
    return launch(queue.with_room(), function,
                  ceil_div(parameters.workers() * parameters.splits(), workers),
                  32 * workers * sharers, shared_bytes, parameters);
  };
  return {start, tile_rows, workers, smaller(kMostBlocks, device.shared_bytes / shared_bytes)};
}

}  // namespace jaxflash::cuda::decode
