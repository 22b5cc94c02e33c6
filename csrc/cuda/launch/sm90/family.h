// The kernels for one element type and one pair of head dimensions. Each file in instances/
// compiles some.
#pragma once

#include "cuda/launch/sm90/choice.h"
#include "cuda/launch/sm90/wide_backward.h"

namespace jaxflash::cuda::sm90 {

template <class Element, int kHeadSize, int kValueSize>
struct Family {
  static Status run(const ForwardCall& call, const Prepass& prepass, const Queue& queue);
  static Status run(const BackwardCall& call, const Prepass& prepass, const Queue& queue);
};

// Calls with no options have one more family.
inline constexpr std::array<HeadDims, 6> kPlainHeadDims{
    {{64, 64}, {96, 96}, {128, 128}, {192, 128}, {192, 192}, {256, 256}}};

template <class Call>
Status run(const Call& call, const Prepass& prepass, const Queue& queue) {
  const auto run_family = [&](auto family) { return family.run(call, prepass, queue); };
  bool is_plain = kernel_options(call.attention) == 0;
  if constexpr (std::is_same_v<Call, BackwardCall>) {
    if (call.query_accumulator && !can_pair(call.attention))
      return run_wide_backward(call, prepass, queue);
    is_plain &= !call.scale_gradient;
  } else {
    is_plain |= call.attention.is_invariant;  // See `invariant_tiling`.
  }
  return is_plain ? with_family<Family, kPlainHeadDims>(call.attention, run_family)
                  : with_family<Family>(call.attention, run_family);
}

}  // namespace jaxflash::cuda::sm90
