// Attention in float32 at full precision, on Hopper's tensor cores.
#pragma once

#include "cuda/launch/prepass.h"

namespace jaxflash::cuda::sm90::float32 {

// Whether the kernels take this call. It sees only what both passes share, since the backward pass
// must find the forward pass's logits bit for bit.
bool takes(const Attention& attention);

// These need B, T, S and N above zero.
Status run(const ForwardCall& call, const Prepass& prepass, const Queue& queue);
Status run(const BackwardCall& call, const Prepass& prepass, const Queue& queue);

}  // namespace jaxflash::cuda::sm90::float32
