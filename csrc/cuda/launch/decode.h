// Launches the decoding kernels. cuda/kernels/decode/parameters.h says how they share the work.
#pragma once

#include "cuda/launch/splitkv.h"
#include "cuda/launch/workspace.h"

namespace jaxflash::cuda::decode {

// Whether a contiguous call is faster this way, and has the workspace for it.
bool suits(const ForwardCall& call, const Device& device);

// The most queries that a sequence may have for this way to be the faster.
int most_queries(const Attention& attention, const Device& device);

// The one that takes this call on any GPU.
SplitKvKernel portable_kernel(const Attention& attention, const Device& device);

// Computes the sequences with at most `plan.split_queries` queries, and a ragged batch's padding.
// Takes the rest of the workspace.
Status run(const SplitKvKernel& kernel, const ForwardCall& call, const Plan& plan,
           const Sequences& sequences, WorkspaceAllocator& allocator, const Queue& queue);

// Whether the tensor cores' kernels can read heads of these sizes where they lie.
inline bool has_whole_pieces(const Attention& attention) {
  const int multiple = 16 / size_of(attention.key_dtype);
  return size_of(attention.dtype) == 2 && attention.shape.head_size % multiple == 0 &&
         attention.shape.value_size % multiple == 0;
}

}  // namespace jaxflash::cuda::decode
