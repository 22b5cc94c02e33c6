// The first pass over segment ids and a mask array, which lets kernels skip the tiles they hide.
#pragma once

#include "core/call.h"
#include "cuda/runtime.h"
#include "cuda/tile/plan.cuh"

namespace jaxflash::cuda {

// Fills whichever of `plan`'s arrays are not null.
Status survey(const Attention& attention, const Plan& plan, const Queue& queue);

}  // namespace jaxflash::cuda
