// Which of a family's kernels a call needs, and their launch.
#pragma once

#include "cuda/kernels/sm80/backward.cuh"
#include "cuda/kernels/sm80/forward.cuh"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm80/family.h"

namespace jaxflash::cuda::sm80 {

// A plain kernel can take a mask function too.
inline bool is_general(const Attention& attention) { return options_of(attention, kMaskMod) != 0; }

template <class Kernel>
Status launch_items(const typename Kernel::Parameters& parameters, const Queue& queue) {
  constexpr bool kIsForward = std::is_same_v<typename Kernel::Parameters, ForwardParameters>;
  const KernelSource source = source_of<typename Kernel::Shared, Kernel>(
      kIsForward ? "cuda/kernels/sm80/forward.cuh" : "cuda/kernels/sm80/backward.cuh",
      "sm80::kernel");
  return launch(queue, launchable<kernel<Kernel>>.or_from(source), parameters.schedule.items,
                Kernel::kThreads, sizeof(typename Kernel::Shared), parameters);
}

// One block for each tile of rows of each of `heads`.
template <class Kernel, bool kLarge>
Status launch_kernel(typename Kernel::Parameters parameters, int heads, const Queue& queue) {
  static_assert(sizeof(typename Kernel::Shared) <= (kLarge ? kLargeBytes : kSmallBytes));
  const Attention& attention = parameters.call.attention;
  JAXFLASH_TRY(make_schedule(attention, attention.mask.tokens<Kernel::kSide>().count, Kernel::kRows,
                             heads, queue.device, nullptr, parameters.schedule));
  return launch_items<Kernel>(parameters, queue);
}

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
  static_assert(sizeof(typename Kernel::Shared) <= kSmallBytes);
  JAXFLASH_TRY(schedule_queries(attention, prepass.plan, Kernel::kRows, queue, nullptr,
                                parameters.schedule));
  return launch_items<Kernel>(parameters, queue);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const BackwardCall& call, const Prepass& prepass,
                                                   const Queue& queue) {
  static constexpr HeadDims kHeadDims{kHeadSize, kValueSize};
  const Attention& attention = call.attention;
  const auto parameters = [&](const BackwardCall& part) {
    return BackwardParameters{
        part, Scalars::of(attention), prepass.plan, {}, static_cast<const float*>(prepass.delta)};
  };
  const auto by_keys = [&](const BackwardCall& part, const Queue& queue) {
    return launch_pass<BackwardByKeys, Element, kHeadDims, Pass::kKeys>(
        parameters(part), part.key_gradient.heads, is_general(attention), queue);
  };
  const auto by_queries = [&](const BackwardCall& part, const Queue& queue) {
    return launch_pass<BackwardByQueries, Element, kHeadDims, Pass::kQueries>(
        parameters(part), attention.shape.heads, is_general(attention) || part.scale_gradient,
        queue);
  };
  return run_backward(call, prepass.is_spoiled, queue, by_keys, by_queries);
}

}  // namespace jaxflash::cuda::sm80
