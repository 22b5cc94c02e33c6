// Attention in float32 and float64 at full precision, on any GPU's FMA units.
#pragma once

#include "core/call.h"
#include "cuda/launch/prepass.h"
#include "cuda/launch/runtime.h"
#include "cuda/launch/splitkv.h"

namespace jaxflash::cuda::simt {

// These need B, T, S and N above zero, and head sizes from 1 to 256.
Status forward(const ForwardCall& call, const Prepass& prepass, const Queue& queue);
Status backward(const BackwardCall& call, const Prepass& prepass, const Queue& queue);

// For any type and head size.
decode::SplitKvKernel splitkv(const Attention& attention, const Device& device);

}  // namespace jaxflash::cuda::simt
