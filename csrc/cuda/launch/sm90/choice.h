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

inline bool can_pair(const Attention& attention) {
  return can_pair({attention.shape.head_size, attention.shape.value_size},
                  kernel_options(attention) == 0);
}

// Whether the kernel and the mask allow a `DqOrder`: see cuda/kernels/sm90/dq_turns.cuh.
inline bool can_order(const Attention& attention) {
  const Mask& mask = attention.mask;
  return can_pair(attention) && mask.window_left >= kOpenWindow && !mask.windows &&
         !mask.queries.segments && !mask.array.data && !mask.mod;
}

// Whether blocks that own keys can add up the query's gradient too.
inline bool can_accumulate(const BackwardCall& call) {
  const Attention& attention = call.attention;
  if (call.deterministic) return can_order(attention);
  return can_pair(attention) || options_of(attention) == 0;
}

// For a call with a query accumulator.
inline DqOrder dq_order_of(const BackwardCall& call) {
  constexpr int kMostQueries = 8192;  // Beyond, clearing the accumulator costs less than waiting.
  const Mask& mask = call.attention.mask;
  const bool all_see_first_key = !mask.queries.lengths && !mask.keys.lengths &&
                                 !mask.query_offsets && mask.query_offset + mask.window_right >= 0;
  return {call.deterministic,
          can_order(call.attention) && all_see_first_key && mask.queries.count <= kMostQueries};
}

}  // namespace jaxflash::cuda::sm90
