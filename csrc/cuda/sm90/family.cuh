// Which of a family's kernels a call needs.
#pragma once

#include "cuda/sm90/backward.cuh"
#include "cuda/sm90/family.h"
#include "cuda/sm90/forward.cuh"

namespace jaxflash::cuda::sm90 {

template <class Element, Widths kWidths, Pass kPass>
Status launch_pass(const BackwardCall& call, const Prepared& prepared, int* counter,
                   const Queue& queue) {
  const bool general =
      needs_general(call.attention) || (kPass == Pass::kQueries && call.scale_gradient);
  const auto launcher = general ? launch_backward<Config<Element, kWidths, true, kPass>>
                                : launch_backward<Config<Element, kWidths, false, kPass>>;
  return launcher(call, prepared, counter, queue);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const ForwardCall& call,
                                                   const Prepared& prepared, const Queue& queue) {
  constexpr Widths kWidths{kHeadSize, kValueSize};
  const auto launcher = needs_general(call.attention)
                            ? launch_forward<Config<Element, kWidths, true, Pass::kForward>>
                            : launch_forward<Config<Element, kWidths, false, Pass::kForward>>;
  return launcher(call, prepared, queue);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::run(const BackwardCall& call,
                                                   const Prepared& prepared, const Queue& queue) {
  static constexpr Widths kWidths{kHeadSize, kValueSize};
  int* counter = prepared.counters;
  const auto by_keys = [&](const BackwardCall& part) -> Status {
    if constexpr (can_pair(kWidths)) {
      return launch_pass<Element, kWidths, Pass::kKeysAndValues>(part, prepared, counter++, queue);
    } else {
      JAXFLASH_TRY(
          (launch_pass<Element, kWidths, Pass::kValues>(part, prepared, counter++, queue)));
      return launch_pass<Element, kWidths, Pass::kKeys>(part, prepared, counter++, queue);
    }
  };
  const auto by_queries = [&](const BackwardCall& part) {
    return launch_pass<Element, kWidths, Pass::kQueries>(part, prepared, counter++, queue);
  };
  return run_backward(call, queue, can_pair(kWidths), by_keys, by_queries);
}

}  // namespace jaxflash::cuda::sm90
