// Which portable kernels there are, and their tiles. docs/design.md gives the reasons.
#pragma once

#include "cuda/kernels/common/head_dims.h"

namespace jaxflash::cuda::sm80 {

// What a kernel computes: the output, or the gradients with a block owning keys or queries.
enum class Pass { kForward, kKeys, kQueries };

// The shared memory that a block may take: on consumer cards, and on an A100 or anything larger.
inline constexpr int kSmallBytes = 99 * 1024;
inline constexpr int kLargeBytes = 163 * 1024;

struct Tiling {
  int warps;
  int queries;
  int keys;
  int stages = 1;  // of the queries, in a block that owns keys
};

constexpr Tiling tiling_of(Pass pass, HeadDims dims, bool general, bool large) {
  const int width = dims.head;
  if (pass == Pass::kQueries) return {4, 64, width <= 128 ? 64 : 32};
  if (pass == Pass::kKeys) {
    if (width == 64) return {8, large && !general ? 128 : 64, 128, 2};
    if (width <= 128) return large ? Tiling{8, 64, 128, 2} : Tiling{8, 64, 64};
    return large ? Tiling{8, 64, 64} : Tiling{4, 32, 32};
  }
  if (width == 64) return {4, 128, general ? 64 : 128};
  if (width <= 128) return {4, 128, !general && (large || width == 96) ? 64 : 32};
  if (width == 192) return {4, large ? 128 : 64, 32};
  return large ? Tiling{8, 128, general ? 32 : 64} : Tiling{4, 64, general ? 32 : 64};
}

// For the forward kernel that reads a cache, on any GPU.
constexpr Tiling cached_tiling(HeadDims dims) { return {4, 64, dims.head <= 192 ? 64 : 32}; }

// Heads above `kLargestUsualHead` have general kernels alone, and of these sizes.
inline constexpr HeadDims kLargestDims{kLargestHead, kLargestValue};

constexpr Tiling large_head_tiling(Pass pass, bool large) {
  if (pass == Pass::kForward) return large ? Tiling{8, 64, 32} : Tiling{4, 32, 16};
  return large ? Tiling{8, 32, 32} : Tiling{4, 16, 16};
}

// A "general" kernel takes every `Option`, and a plain one none.
template <class ElementType, HeadDims kHeadDimsValue, bool kIsGeneral, Tiling kTilingValue>
struct Config {
  using Element = ElementType;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr int kHeadSize = kHeadDimsValue.head;
  static constexpr int kValueSize = kHeadDimsValue.value;
  static constexpr int kWarps = kTilingValue.warps;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kQueries = kTilingValue.queries;
  static constexpr int kKeys = kTilingValue.keys;
  static constexpr int kStages = kTilingValue.stages;
};

}  // namespace jaxflash::cuda::sm80
