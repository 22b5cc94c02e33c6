// How a call in a 16-bit type is shared out among the tensor-core kernels, on any GPU.
//
// A "family" is the kernels for one element type and one pair of head dimensions. Its `run` takes a
// call of either pass, with B, T, S and N above zero and head sizes that are multiples of 8.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>

#include "core/score_rule.h"
#include "cuda/kernels/common/head_dims.h"
#include "cuda/launch/runtime.h"

namespace jaxflash::cuda {

// A call takes the first that fits it.
inline constexpr std::array<HeadDims, 5> kAllHeadDims{
    {{64, 64}, {96, 96}, {128, 128}, {192, 128}, {256, 256}}};

// Calls `run(family)` with the narrowest family that fits.
template <template <class, int, int> class Family, const auto& kChoices = kAllHeadDims,
          size_t kIndex = 0, class Run>
Status with_family(const Attention& attention, Run run) {
  const Shape& shape = attention.shape;
  if constexpr (kIndex == kChoices.size()) {
    return unsupported("no kernel takes head sizes ", shape.head_size, " and ", shape.value_size);
  } else {
    constexpr HeadDims kHeadDims = kChoices[kIndex];
    if (shape.head_size > kHeadDims.head || shape.value_size > kHeadDims.value) {
      return with_family<Family, kChoices, kIndex + 1>(attention, run);
    }
    if (attention.dtype == DType::kFloat16) {
      return run(Family<__half, kHeadDims.head, kHeadDims.value>{});
    }
    return run(Family<__nv_bfloat16, kHeadDims.head, kHeadDims.value>{});
  }
}

// Scales and rounds the query accumulator into the query's gradient. Sets `*is_spoiled`, unless
// that is null, if a sum is not finite.
Status convert_dq(const BackwardCall& call, int* is_spoiled, const Queue& queue);

// Splits a backward call. `by_keys(call, queue)` computes the key's and the value's gradients, and
// the query's and the bias's if there is a query accumulator. `by_queries(call, queue)` computes
// the others.
template <class ByKeys, class ByQueries>
Status run_backward(BackwardCall call, int* is_spoiled, const Queue& queue, ByKeys by_keys,
                    ByQueries by_queries) {
  if (call.key_gradient.data) {
    BackwardCall part = call;
    if (!call.query_accumulator) part.bias_gradient = {};
    JAXFLASH_TRY(by_keys(part, queue.followed(call.query_gradient.data)));
    call.adds_to_captures = false;
  }
  if (call.query_accumulator) return convert_dq(call, is_spoiled, queue);

  // Under a softcap the bias's gradient is not the dot products', so it gets a launch of its own.
  if (call.bias_gradient.data && call.attention.score.softcap != 0) {
    BackwardCall bias_only = call;
    bias_only.query_gradient = {};
    bias_only.scale_gradient = nullptr;
    JAXFLASH_TRY(by_queries(bias_only, queue));
    call.bias_gradient = {};
    call.adds_to_captures = false;
  }
  const bool is_wanted = call.query_gradient.data || call.bias_gradient.data ||
                         call.scale_gradient || call.adds_to_captures;
  return is_wanted ? by_queries(call, queue) : Status{};
}

}  // namespace jaxflash::cuda
