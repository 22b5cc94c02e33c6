// Which of a family's kernels a call needs.
#pragma once

#include "cuda/launch/sm90/backward.cuh"
#include "cuda/launch/sm90/family.h"
#include "cuda/launch/sm90/forward.cuh"

namespace jaxflash::cuda::sm90 {

template <unsigned kValue>
inline constexpr std::integral_constant<unsigned, kValue> kConstant;

// Calls `run(config)`.
template <class Element, HeadDims kHeadDims, Pass kPass, bool kInvariant = false, class Run>
Status with_config(unsigned options, Run run) {
  const auto with = [&]<unsigned kOptions>(std::integral_constant<unsigned, kOptions>) {
    return run(Config<Element, kHeadDims, kOptions, kPass, kInvariant>{});
  };
  if constexpr (has_kernel(kPass, kHeadDims, true)) {
    if (options == 0) return with(kConstant<0>);
  }
  if constexpr (has_own_kernel(kSoftcap, kPass, kHeadDims)) {
    if (options == kSoftcap) return with(kConstant<kSoftcap>);
  }
  if constexpr (has_own_kernel(kAlibi, kPass, kHeadDims)) {
    if (options == kAlibi) return with(kConstant<kAlibi>);
  }
  if constexpr (has_own_kernel(kDropout, kPass, kHeadDims) && !kInvariant) {
    if (options == kDropout) return with(kConstant<kDropout>);
  }
  if constexpr (has_own_kernel(kScoreMod, kPass, kHeadDims)) {
    if (options == kScoreMod) return with(kConstant<kScoreMod>);
  }
  if constexpr (has_kernel(kPass, kHeadDims, false) || kInvariant) {
    return with(kConstant<kAnyOptions>);
  } else {
    return internal_error("no kernel of this family takes the call's options");
  }
}

template <class Element, HeadDims kHeadDims, Pass kPass>
Status launch_pass(const BackwardCall& call, const Prepass& prepass, int* counter,
                   const Queue& queue) {
  const bool general = kPass == Pass::kQueries && call.scale_gradient;
  return with_config<Element, kHeadDims, kPass>(
      general ? kAnyOptions : kernel_options(call.attention), [&](auto config) {
        return launch_backward<decltype(config)>(call, prepass, counter, queue);
      });
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const ForwardCall& call, const Prepass& prepass,
                                                   const Queue& queue) {
  const unsigned options = kernel_options(call.attention);
  if constexpr (kHeadSize <= 96) {
    if (const auto items = short_items_of(call.attention, prepass.plan)) {
      const auto run = options ? launch_short_forward<ShortForward<Element, kHeadSize, true>>
                               : launch_short_forward<ShortForward<Element, kHeadSize, false>>;
      return run(call, prepass, *items, queue);
    }
  }
  constexpr HeadDims kHeadDims{kHeadSize, kValueSize};
  const auto run = [&](auto config) {
    return launch_forward<decltype(config)>(call, prepass, queue);
  };
  if (call.attention.is_invariant)
    return with_config<Element, kHeadDims, Pass::kForward, true>(options, run);
  return with_config<Element, kHeadDims, Pass::kForward>(options, run);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const BackwardCall& call, const Prepass& prepass,
                                                   const Queue& queue) {
  static constexpr HeadDims kHeadDims{kHeadSize, kValueSize};
  int* counter = prepass.counters;
  const auto by_keys = [&](const BackwardCall& part, const Queue& queue) -> Status {
    if (can_pair(part.attention)) {
      return launch_pass<Element, kHeadDims, Pass::kKeysAndValues>(part, prepass, counter++, queue);
    } else {
      JAXFLASH_TRY((launch_pass<Element, kHeadDims, Pass::kValues>(part, prepass, counter++,
                                                                   queue.followed())));
      return launch_pass<Element, kHeadDims, Pass::kKeys>(part, prepass, counter++, queue);
    }
  };
  const auto by_queries = [&](const BackwardCall& part, const Queue& queue) {
    return launch_pass<Element, kHeadDims, Pass::kQueries>(part, prepass, counter++, queue);
  };
  return run_backward(call, prepass.is_spoiled, queue, by_keys, by_queries);
}

}  // namespace jaxflash::cuda::sm90
