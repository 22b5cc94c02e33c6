// Hopper's kernels for heads or values above `kLargestUsualHead`, in 16 bits.
#pragma once

#include "cuda/launch/prepass.h"
#include "cuda/launch/splitkv.h"

namespace jaxflash::cuda::sm90 {

// These need what a family's do. The backward call has no query accumulator.
Status run_large(const ForwardCall& call, const Prepass& prepass, const Queue& queue);
Status run_large(const BackwardCall& call, const Prepass& prepass, const Queue& queue);

// The portable kernels have the other calls.
inline bool takes_large(const ForwardCall&) { return true; }
inline bool takes_large(const BackwardCall& call) {
  return call.attention.shape.head_size <= kLargestValue && !call.scale_gradient;
}

decode::SplitKvKernel large_splitkv();

}  // namespace jaxflash::cuda::sm90
