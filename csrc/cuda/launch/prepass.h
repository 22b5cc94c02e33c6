// The small passes that run before any family's main kernels, and the workspace that they fill.
#pragma once

#include "core/call.h"
#include "cuda/kernels/common/dq_order.h"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/launch/runtime.h"

namespace jaxflash::cuda {

struct Prepass {
  Plan plan;
  int* counters = nullptr;      // kCounters zeros, for kernels that hand out work as they go
  const void* delta = nullptr;  // real [B,N,T], in the backward pass: see BackwardCall
  int* is_spoiled =
      nullptr;      // a further zero, in the first of two runs: see cuda/launch/isolation.h
  Workspace spare;  // what is left of the workspace
  DqOrder dq_order;
};

// These need B, T, S and N above zero. The second also clears the bias's gradient and the query
// accumulator, where the call has them. With `orders_dq` it makes a `DqOrder` instead, if there is
// room.
Status run_prepasses(const ForwardCall& call, const Queue& queue, Prepass& prepass);
Status run_prepasses(const BackwardCall& call, bool orders_dq, const Queue& queue,
                     Prepass& prepass);

}  // namespace jaxflash::cuda
