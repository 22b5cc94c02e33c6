// The online softmax for weights that are rounded to FP8.
//
// The shift is the running maximum, so its weight is exact. Each step's weights are then lifted by
// a power of two, which gives them all of e4m3's range below the step's own largest. Otherwise one
// leading key would flush all other steps to zero. Sums are rescaled in every step anyway.
#pragma once

#include "cuda/kernels/common/elements.cuh"
#include "cuda/kernels/tile/online_softmax.cuh"

namespace jaxflash::cuda::sm90 {

class Fp8Softmax {
 public:
  static constexpr bool kKnowsMaxima = true;

  // Gives the weights, and what earlier ones must be multiplied by.
  template <int kColumns>
  JAXFLASH_DEVICE void weigh(Fragment<kColumns>& scores, float factor, float (&corrections)[2],
                             Fp8Fragment<kColumns>& weights) {
    const float multiplier = factor * kLog2E;
    int tops[] = {extreme(scores, 0, Largest{}), extreme(scores, 1, Largest{})};
    const auto top = [&](int half) { return __int_as_float(tops[half]); };
    float maxima[] = {fmaxf(maxima_[0], top(0)), fmaxf(maxima_[1], top(1))};
    const auto lift_below = [&](float shift, int half) {
      // Rounding down beside 2^23 leaves a whole number, sooner than a conversion would.
      const float gap = __fmaf_rd(shift - top(half), multiplier, 0x1p23f);
      return fminf(gap - (0x1p23f - kLeastLift), kMostLift);
    };
    // These come before the vote, whose latency hides theirs.
    float lifts[] = {lift_below(maxima[0], 0), lift_below(maxima[1], 1)};
    float offsets[2];
    const auto work_out = [&](int half, float shift, bool large) {
      offsets[half] = lifts[half] - (large ? 0.0f : __fmul_rn(shift, multiplier));
      corrections[half] = fmaf(maxima_[half] - shift, multiplier, lifts[half] - lifts_[half]);
    };
    const bool is_usual = (tops[0] | tops[1]) >= 0 &&
                          fmaxf(maxima[0], maxima[1]) * multiplier <= kLargestFusedExponent;
    if (__builtin_expect(__all_sync(kAllLanes, is_usual), true)) {
      work_out(0, maxima[0], false);
      work_out(1, maxima[1], false);
    } else {
      float subtrahends[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int nearest = extreme(scores, half, NearestZero{});
        if (tops[half] < 0) tops[half] = nearest;
        maxima[half] = fmaxf(maxima_[half], top(half));
        const float shift = maxima[half] == -INFINITY ? 0.0f : maxima[half];
        const bool large = fabsf(shift * multiplier) > kLargestFusedExponent;
        lifts[half] = lift_below(shift, half);
        work_out(half, shift, large);
        subtrahends[half] = large ? shift : 0.0f;
      }
      if (__any_sync(kAllLanes, subtrahends[0] != 0 || subtrahends[1] != 0)) {
        scores.each([&](float& x, int half, int) { x -= subtrahends[half]; });
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      corrections[half] = fast_exp2(corrections[half]);
      maxima_[half] = maxima[half];
      lifts_[half] = lifts[half];
    }
    scores.each([&](float& x, int half, int slot) {
      x = fast_exp2(fmaf(x, multiplier, offsets[half]));
      sums_[half] = slot == 0 ? fmaf(sums_[half], corrections[half], x) : sums_[half] + x;
    });
#pragma unroll
    for (int i = 0; i < kColumns / 8; ++i) {
      const int half = i % 2;
      const int slot = i / 2 * 4;
      const uint16_t low = narrow_pair(scores(half, slot), scores(half, slot + 1));
      const uint16_t high = narrow_pair(scores(half, slot + 2), scores(half, slot + 3));
      asm("mov.b32 %0, {%1, %2};" : "=r"(weights.registers[i]) : "h"(low), "h"(high));
    }
  }

  JAXFLASH_DEVICE float shift(int half) const { return maxima_[half]; }
  JAXFLASH_DEVICE float sum(int half) const { return quad_sum(sums_[half]) * lowering(half); }
  JAXFLASH_DEVICE float max_logit(int half, float factor) const { return maxima_[half] * factor; }

  // What undoes the lift of a sum.
  JAXFLASH_DEVICE float lowering(int half) const { return fast_exp2(-lifts_[half]); }

 private:
  static constexpr float kLeastLift = 8;  // in bits; e4m3 ends at 448
  static constexpr float kMostLift = 32;

  // One instruction takes the extreme of three integers. As such, the largest of some floats is
  // their maximum unless all are negative, and then the one nearest zero is.
  struct Largest {
    JAXFLASH_DEVICE int operator()(int a, int b, int c) const { return __vimax3_s32(a, b, c); }
  };
  struct NearestZero {
    JAXFLASH_DEVICE int operator()(int a, int b, int c) const { return __vimin3_u32(a, b, c); }
  };

  // Of a whole row, as bits.
  template <int kColumns, class Pick>
  JAXFLASH_DEVICE static int extreme(const Fragment<kColumns>& scores, int half, Pick pick) {
    const auto bits = [&](int slot) { return __float_as_int(scores(half, slot)); };
    int found[] = {bits(0), bits(1)};  // independent chains
#pragma unroll
    for (int slot = 2; slot < Fragment<kColumns>::kSlots; slot += 2) {
      found[slot / 2 % 2] = pick(found[slot / 2 % 2], bits(slot), bits(slot + 1));
    }
    const int own = pick(found[0], found[1], found[1]);
    const auto other = [&](int distance) { return __shfl_xor_sync(kAllLanes, own, distance); };
    return pick(pick(own, other(1), other(2)), other(3), own);
  }

  float maxima_[2] = {-INFINITY, -INFINITY};
  float lifts_[2] = {0, 0};
  float sums_[2] = {0, 0};
};

}  // namespace jaxflash::cuda::sm90
