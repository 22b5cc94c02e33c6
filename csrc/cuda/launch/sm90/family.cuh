// Which of a family's kernels a call needs.
#pragma once

#include "cuda/launch/sm90/backward.cuh"
#include "cuda/launch/sm90/family.h"
#include "cuda/launch/sm90/forward.cuh"

namespace jaxflash::cuda::sm90 {

// The options that choose a kernel, which can take a mask function besides. The softcap's own
// leaves the cap to the exponential.
inline unsigned kernel_options(const Attention& attention) {
  const unsigned options = options_of(attention, kMaskMod);
  return options == kSoftcap && !can_defer(attention.score.softcap) ? kAnyOptions : options;
}

// Calls `run(config)`.
template <class Element, HeadDims kHeadDims, Pass kPass, class Run>
Status with_config(unsigned options, Run run) {
  if (options == 0) return run(Config<Element, kHeadDims, 0, kPass>{});
  if constexpr (has_own_kernel(kSoftcap, kPass, kHeadDims)) {
    if (options == kSoftcap) return run(Config<Element, kHeadDims, kSoftcap, kPass>{});
  }
  if constexpr (has_own_kernel(kAlibi, kPass, kHeadDims)) {
    if (options == kAlibi) return run(Config<Element, kHeadDims, kAlibi, kPass>{});
  }
  if constexpr (has_own_kernel(kDropout, kPass, kHeadDims)) {
    if (options == kDropout) return run(Config<Element, kHeadDims, kDropout, kPass>{});
  }
  if constexpr (has_own_kernel(kScoreMod, kPass, kHeadDims)) {
    if (options == kScoreMod) return run(Config<Element, kHeadDims, kScoreMod, kPass>{});
  }
  return run(Config<Element, kHeadDims, kAnyOptions, kPass>{});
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
  return with_config<Element, HeadDims{kHeadSize, kValueSize}, Pass::kForward>(
      kernel_options(call.attention),
      [&](auto config) { return launch_forward<decltype(config)>(call, prepass, queue); });
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const BackwardCall& call, const Prepass& prepass,
                                                   const Queue& queue) {
  static constexpr HeadDims kHeadDims{kHeadSize, kValueSize};
  int* counter = prepass.counters;
  const auto by_keys = [&](const BackwardCall& part, const Queue& queue) -> Status {
    if constexpr (can_pair(kHeadDims)) {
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
