// Which of a family's kernels a call needs.
#pragma once

#include "cuda/sm90/backward.cuh"
#include "cuda/sm90/family.h"
#include "cuda/sm90/forward.cuh"

namespace jaxflash::cuda::sm90 {

inline bool needs_general(const Attention& attention) {
  return !attention.score.is_plain() || attention.mask.array.data || attention.dropout.seeds;
}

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
Status Family<Element, kHeadSize, kValueSize>::forward(const ForwardCall& call,
                                                       const Prepared& prepared,
                                                       const Queue& queue) {
  constexpr Widths kWidths{kHeadSize, kValueSize};
  const auto launcher = needs_general(call.attention)
                            ? launch_forward<Config<Element, kWidths, true, Pass::kForward>>
                            : launch_forward<Config<Element, kWidths, false, Pass::kForward>>;
  return launcher(call, prepared, queue);
}

template <class Element, int kHeadSize, int kValueSize>
Status Family<Element, kHeadSize, kValueSize>::backward(const BackwardCall& call,
                                                        const Prepared& prepared,
                                                        const Queue& queue) {
  constexpr Widths kWidths{kHeadSize, kValueSize};
  int* counter = prepared.counters;
  BackwardCall rest = call;
  if (!can_pair(kWidths) || !call.key_gradient.data || !call.query_gradient.data ||
      call.bias_gradient.data || call.scale_gradient || call.deterministic) {
    rest.query_accumulator = nullptr;
  }

  if (call.key_gradient.data) {
    if constexpr (can_pair(kWidths)) {
      JAXFLASH_TRY(
          (launch_pass<Element, kWidths, Pass::kKeysAndValues>(rest, prepared, counter++, queue)));
    } else {
      JAXFLASH_TRY(
          (launch_pass<Element, kWidths, Pass::kValues>(rest, prepared, counter++, queue)));
      JAXFLASH_TRY((launch_pass<Element, kWidths, Pass::kKeys>(rest, prepared, counter++, queue)));
    }
  }
  if (rest.query_accumulator) return {};

  // Under a softcap the bias's gradient is not the dot products', so it gets a launch of its own.
  if (call.bias_gradient.data && call.attention.score.softcap != 0) {
    BackwardCall bias_only = rest;
    bias_only.query_gradient = {};
    bias_only.scale_gradient = nullptr;
    JAXFLASH_TRY(
        (launch_pass<Element, kWidths, Pass::kQueries>(bias_only, prepared, counter++, queue)));
    rest.bias_gradient = {};
  }
  if (!rest.query_gradient.data && !rest.bias_gradient.data && !rest.scale_gradient) return {};
  return launch_pass<Element, kWidths, Pass::kQueries>(rest, prepared, counter, queue);
}

}  // namespace jaxflash::cuda::sm90
