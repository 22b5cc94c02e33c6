// The portable kernels for heads or values above `kLargestUsualHead`, in 16 bits.
#pragma once

#include "cuda/launch/prepass.h"
#include "cuda/launch/splitkv.h"

namespace jaxflash::cuda::sm80 {

// These need what a family's do. The backward call has no query accumulator.
Status run_large(const ForwardCall& call, const Prepass& prepass, const Queue& queue);
Status run_large(const BackwardCall& call, const Prepass& prepass, const Queue& queue);

// Needs `decode::has_whole_pieces`.
decode::SplitKvKernel large_splitkv(const Attention& attention, const Device& device);

}  // namespace jaxflash::cuda::sm80
