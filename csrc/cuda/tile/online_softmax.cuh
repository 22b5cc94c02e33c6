// The running maximum and sum of a thread's two rows.
#pragma once

#include "core/softmax.h"
#include "cuda/tile/fragment.cuh"

namespace jaxflash::cuda {

// `exp2(x * c - m * c)` takes one fused multiply-add, but carries the rounding of `m * c` into the
// exponent. Past this size of `m * c`, kernels subtract first: otherwise huge logits overflow.
inline constexpr float kLargestFusedExponent = 4096.0f;

struct OnlineSoftmax {
  float maxima[2] = {-INFINITY, -INFINITY};  // of the scores, without their factor
  float sums[2] = {0, 0};                    // this lane's share

  // Replaces scores, whose logits are `factor` times as large, by their weights, and gives what
  // the earlier weights must be multiplied by.
  template <int kColumns>
  JAXFLASH_DEVICE void update(Fragment<kColumns>& scores, float factor, float (&corrections)[2]) {
    const float multiplier = factor * kLog2E;
    float tops[2][2] = {{maxima[0], -INFINITY}, {maxima[1], -INFINITY}};  // two chains a row
    scores.each([&](float x, int half, int slot) {
      tops[half][slot % 2] = fmaxf(tops[half][slot % 2], x);
    });

    float origins[2];
    float exponents[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = quad_max(fmaxf(tops[half][0], tops[half][1]));
      origins[half] = top == -INFINITY ? 0.0f : top;
      exponents[half] = origins[half] * multiplier;
      corrections[half] = fast_exp2((maxima[half] - origins[half]) * multiplier);
      maxima[half] = top;
    }
    const float largest = fmaxf(fabsf(exponents[0]), fabsf(exponents[1]));
    if (__builtin_expect(__any_sync(kAllLanes, largest > kLargestFusedExponent), false)) {
      scores.each([&](float& x, int half, int) { x -= origins[half]; });
      exponents[0] = exponents[1] = 0;
    }

    sums[0] *= corrections[0];
    sums[1] *= corrections[1];
    scores.each([&](float& x, int half, int) {
      x = fast_exp2(fmaf(x, multiplier, -exponents[half]));
      sums[half] += x;
    });
  }

  JAXFLASH_DEVICE FinishedRow<float> finish(int half, float factor, float sink) const {
    return finish_row(__fmul_rn(maxima[half], factor), quad_sum(sums[half]), sink);
  }
};

}  // namespace jaxflash::cuda
