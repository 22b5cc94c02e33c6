// Which of Hopper's kernels a call gets.
#pragma once

#include "cuda/kernels/sm90/bias_stages.cuh"
#include "cuda/kernels/sm90/config.h"
#include "cuda/launch/families.h"
#include "cuda/launch/prepass.h"

namespace jaxflash::cuda::sm90 {

// The options that choose a kernel, which can take a mask function besides. The softcap's own
// leaves the cap to the exponential, and the bias's own leaves the bias to TMA.
inline unsigned kernel_options(const Attention& attention) {
  const unsigned options = options_of(attention, kMaskMod);
  if (options == kSoftcap && !can_defer(attention.score.softcap)) return kAnyOptions;
  return options == kBias && !can_stage_bias(attention) ? kAnyOptions : options;
}

inline bool can_pair(const Attention& attention) {
  return can_pair({attention.shape.head_size, attention.shape.value_size},
                  kernel_options(attention) == 0);
}

// Whether blocks that own keys can add up the query's gradient too.
inline bool can_accumulate(const Attention& attention) {
  return can_pair(attention) || options_of(attention) == 0;
}

// Whether a call with a query accumulator gets a `DqOrder`.
inline bool orders_dq(const Attention& attention) {
  constexpr int kMostQueries = 2048;  // Beyond, clearing the accumulator costs less than waiting.
  const Mask& mask = attention.mask;
  const bool has_arrays = mask.queries.lengths || mask.keys.lengths || mask.query_offsets ||
                          mask.windows || mask.queries.segments || mask.array.data || mask.mod;
  const bool all_see_first_key =
      !has_arrays && mask.window_left >= kOpenWindow && mask.query_offset + mask.window_right >= 0;
  return can_pair(attention) && all_see_first_key && mask.queries.count <= kMostQueries;
}

}  // namespace jaxflash::cuda::sm90
