// The tangent pass. Only its plain kernels up to head size 128 are compiled ahead of time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "core/score_rule.h"
#include "cuda/launch/mods.h"
#include "cuda/launch/prepass.h"
#include "cuda/launch/workspace.h"

namespace jaxflash::cuda {

// A thread holds two sums of this width.
inline constexpr int kLargestTangentValue = 128;

// These need B, T, S and N above zero, 16 bits, and head sizes that are multiples of 8.
namespace sm80 {
Status run_tangent(const TangentCall& call, const Prepass& prepass, const Queue& queue);
}
namespace sm90 {
inline constexpr int kLargestTangentHead = 128;
Status run_tangent(const TangentCall& call, const Prepass& prepass, const Queue& queue);
}  // namespace sm90

// As for the other passes, in fill.h, prepass.h and isolation.h. The second run has finite values
// and tangents of values. A key becomes NaN if its value was not finite, and its tangent likewise.
Status run_empty(const TangentCall& call, const Queue& queue);
Status run_prepasses(const TangentCall& call, const Queue& queue, Prepass& prepass);
TangentCall on_copies(const TangentCall& call, WorkspaceAllocator& allocator);
Status inspect_results(const TangentCall& call, int* is_spoiled, const Queue& queue);
Status make_copies(const TangentCall& call, const TangentCall& second, const Queue& queue);

// Calls `run(element, is_general)`, with a value of each type.
template <class Run>
Status with_tangent_kind(const Attention& attention, Run run) {
  const auto with_element = [&](auto element) {
    // A plain kernel can take a mask function too.
    return options_of(attention, kMaskMod) ? run(element, std::true_type{})
                                           : run(element, std::false_type{});
  };
  return attention.dtype == DType::kFloat16 ? with_element(__half{})
                                            : with_element(__nv_bfloat16{});
}

}  // namespace jaxflash::cuda
