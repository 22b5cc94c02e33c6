// The kernels for one element type and one pair of widths. Each file in instances/ compiles some.
#pragma once

#include "cuda/prepare.h"
#include "cuda/sm80/config.h"

namespace jaxflash::cuda::sm80 {

template <class Element, int kHeadSize, int kValueSize>
struct Family {
  static Status run(const ForwardCall& call, const Prepared& prepared, const Queue& queue);
  static Status run(const BackwardCall& call, const Prepared& prepared, const Queue& queue);
};

}  // namespace jaxflash::cuda::sm80
