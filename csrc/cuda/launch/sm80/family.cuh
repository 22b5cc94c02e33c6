// Which of a family's kernels a call needs, and their launch.
#pragma once

#include "cuda/kernels/sm80/backward.cuh"
#include "cuda/kernels/sm80/forward.cuh"
#include "cuda/launch/sm80/family.h"
#include "cuda/launch/sm80/items.cuh"

namespace jaxflash::cuda::sm80 {

// A plain kernel can take a mask function too.
inline bool is_general(const Attention& attention) { return options_of(attention, kMaskMod) != 0; }

template <template <class> class Kernel, class Element, HeadDims kHeadDims, Pass kPass,
          bool kGeneral, class Parameters>
Status launch_for_device(const Parameters& parameters, int heads, const Queue& queue) {
  using Large =
      Kernel<Config<Element, kHeadDims, kGeneral, tiling_of(kPass, kHeadDims, kGeneral, true)>>;
  using Small =
      Kernel<Config<Element, kHeadDims, kGeneral, tiling_of(kPass, kHeadDims, kGeneral, false)>>;
  return queue.device.shared_bytes >= kLargeBytes
             ? launch_kernel<Large, true>(parameters, heads, queue)
             : launch_kernel<Small, false>(parameters, heads, queue);
}

template <template <class> class Kernel, class Element, HeadDims kHeadDims, Pass kPass,
          class Parameters>
Status launch_pass(const Parameters& parameters, int heads, bool general, const Queue& queue) {
  return general
             ? launch_for_device<Kernel, Element, kHeadDims, kPass, true>(parameters, heads, queue)
             : launch_for_device<Kernel, Element, kHeadDims, kPass, false>(parameters, heads,
                                                                           queue);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const ForwardCall& call, const Prepass& prepass,
                                                   const Queue& queue) {
  static constexpr HeadDims kHeadDims{kHeadSize, kValueSize};
  const Attention& attention = call.attention;
  ForwardParameters parameters{call, Scalars::of(attention), prepass.plan};
  if (!prepass.plan.pages.tables && !prepass.plan.key_starts &&
      attention.key_dtype != DType::kFloat8 && !attention.is_invariant) {
    return launch_pass<Forward, Element, kHeadDims, Pass::kForward>(
        parameters, attention.shape.heads, is_general(attention), queue);
  }
  using Kernel = ForwardOf<Config<Element, kHeadDims, true, cached_tiling(kHeadDims)>, true>;
  return launch_cached<Kernel, false>(parameters, queue);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const BackwardCall& call, const Prepass& prepass,
                                                   const Queue& queue) {
  static constexpr HeadDims kHeadDims{kHeadSize, kValueSize};
  const Attention& attention = call.attention;
  const auto by_keys = [&](const BackwardCall& part, const Queue& queue) {
    return launch_pass<BackwardByKeys, Element, kHeadDims, Pass::kKeys>(
        parameters_of(part, prepass), part.key_gradient.heads, is_general(attention), queue);
  };
  const auto by_queries = [&](const BackwardCall& part, const Queue& queue) {
    return launch_pass<BackwardByQueries, Element, kHeadDims, Pass::kQueries>(
        parameters_of(part, prepass), attention.shape.heads,
        is_general(attention) || part.scale_gradient, queue);
  };
  return run_backward(call, prepass.is_spoiled, queue, by_keys, by_queries);
}

}  // namespace jaxflash::cuda::sm80
