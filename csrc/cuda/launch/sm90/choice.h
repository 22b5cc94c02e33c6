// Which of Hopper's kernels a call gets.
#pragma once

#include "cuda/kernels/sm90/config.h"
#include "cuda/launch/families.h"
#include "cuda/launch/prepass.h"

namespace jaxflash::cuda::sm90 {

// The options that choose a kernel, which can take a mask function besides. The softcap's own
// leaves the cap to the exponential.
inline unsigned kernel_options(const Attention& attention) {
  const unsigned options = options_of(attention, kMaskMod);
  return options == kSoftcap && !can_defer(attention.score.softcap) ? kAnyOptions : options;
}

// Whether blocks that own keys have the registers to add up the query's gradient too.
inline bool can_accumulate(const Attention& attention) {
  return can_pair({attention.shape.head_size, attention.shape.value_size},
                  kernel_options(attention) == 0);
}

// Whether the mask allows a `DqOrder`: see cuda/kernels/sm90/dq_turns.cuh.
inline bool can_order(const Mask& mask) {
  return mask.window_left >= kOpenWindow && !mask.windows && !mask.queries.segments &&
         !mask.array.data && !mask.mod;
}

// For a call with a query accumulator.
inline DqOrder dq_order_of(const BackwardCall& call) {
  const Mask& mask = call.attention.mask;
  const bool all_see_first_key = !mask.queries.lengths && !mask.keys.lengths &&
                                 !mask.query_offsets && mask.query_offset + mask.window_right >= 0;
  return {call.deterministic, can_order(mask) && all_see_first_key};
}

}  // namespace jaxflash::cuda::sm90
