// The backward pass in one launch, for plain calls whose heads are too wide for `can_pair`.
#pragma once

#include "cuda/launch/prepass.h"

namespace jaxflash::cuda::sm90 {

// The call must have a query accumulator.
Status run_wide_backward(const BackwardCall& call, const Prepass& prepass, const Queue& queue);

}  // namespace jaxflash::cuda::sm90
