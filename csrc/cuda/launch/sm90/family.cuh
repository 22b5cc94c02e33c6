// Which of a family's kernels a call needs.
#pragma once

#include "cuda/launch/sm90/backward.cuh"
#include "cuda/launch/sm90/family.h"
#include "cuda/launch/sm90/forward.cuh"

namespace jaxflash::cuda::sm90 {

// Calls `run(config)`. The options in `kOwn` may have kernels of their own.
template <class Element, HeadDims kHeadDims, Pass kPass, bool kInvariant = false,
          unsigned kOwn = kInvariant ? kOwnInvariantOptions : kOwnOptions>
Status with_config(unsigned options, auto run) {
  if constexpr (kOwn != 0 && has_own_kernels(kPass, kHeadDims)) {
    constexpr unsigned kOption = kOwn & -kOwn;
    if (options == kOption) return run(Config<Element, kHeadDims, kOption, kPass, kInvariant>{});
    return with_config<Element, kHeadDims, kPass, kInvariant, kOwn - kOption>(options, run);
  } else {
    if constexpr (has_kernel(kPass, kHeadDims, true)) {
      if (options == 0) return run(Config<Element, kHeadDims, 0, kPass, kInvariant>{});
    }
    if constexpr (has_kernel(kPass, kHeadDims, false) || kInvariant) {
      return run(Config<Element, kHeadDims, kAnyOptions, kPass, kInvariant>{});
    } else {
      return internal_error("no kernel of this family takes the call's options");
    }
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
