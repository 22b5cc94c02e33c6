// Calls with no pair of a query and a key, which the kernels need not think about.
#pragma once

#include "core/call.h"
#include "cuda/runtime.h"

namespace jaxflash::cuda {

inline bool is_empty(const Shape& shape) {
  return shape.batch == 0 || shape.queries == 0 || shape.keys == 0 || shape.heads == 0;
}

Status run_empty(const ForwardCall& call, const Queue& queue);
Status run_empty(const BackwardCall& call, const Queue& queue);

}  // namespace jaxflash::cuda
