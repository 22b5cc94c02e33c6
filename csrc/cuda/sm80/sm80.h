// Attention in bfloat16 and float16 on any GPU since Ampere.
#pragma once

#include "core/call.h"
#include "cuda/prepare.h"
#include "cuda/runtime.h"

namespace jaxflash::cuda::sm80 {

// These need B, T, S and N above zero, and head sizes that are multiples of 8 up to 256.
Status forward(const ForwardCall& call, const Prepared& prepared, const Queue& queue);
Status backward(const BackwardCall& call, const Prepared& prepared, const Queue& queue);

}  // namespace jaxflash::cuda::sm80
