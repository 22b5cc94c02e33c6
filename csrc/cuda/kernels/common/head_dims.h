#pragma once

#include "core/tensor.h"

namespace jaxflash::cuda {

// The head sizes that a kernel is compiled for. It serves smaller ones too, filled with zeros.
struct HeadDims {
  int head;
  int value;
};

inline constexpr int kLargestHead = 576;
inline constexpr int kLargestValue = 512;
// Above this, a warp's registers cannot hold a whole row of a result, and "large" kernels take
// over.
inline constexpr int kLargestUsualHead = 256;

JAXFLASH_INLINE bool is_large(const Shape& shape) {
  return larger(shape.head_size, shape.value_size) > kLargestUsualHead;
}

}  // namespace jaxflash::cuda
