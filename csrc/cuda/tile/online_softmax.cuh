// The online softmax of a thread's two rows.
//
// A weight is `exp(logit - origin)`. Any origin gives the same quotient, so it need not follow the
// running maximum: it stays where it is until a weight would pass 2^8. Most tiles then need no
// maximum and no rescaling, and their sums, which are wanted anyway, prove it afterwards.
//
// A warp takes the careful route as a whole, but when a row's origin moves depends on that row
// alone. So no bit of a result depends on other queries, or on keys that its own does not see.
#pragma once

#include "core/call.h"
#include "core/softmax.h"
#include "cuda/tile/fragment.cuh"

namespace jaxflash::cuda {

// `exp2(x * c - m * c)` takes one fused multiply-add, but carries the rounding of `m * c` into the
// exponent. Past this size of `m * c`, kernels subtract first: otherwise huge logits overflow.
inline constexpr float kLargestFusedExponent = 4096.0f;

struct FastMath {
  JAXFLASH_DEVICE static float exp(float x) { return fast_exp2(x * kLog2E); }
  JAXFLASH_DEVICE static float log(float x) { return __logf(x); }
  JAXFLASH_DEVICE static float divide(float x, float y) { return __fdividef(x, y); }
};

// Logits are `factor` times the scores. `keeps(half, slot)` says which weights dropout leaves.
class OnlineSoftmax {
 public:
  // Whether `try_weights` is likely to succeed. It must not be called otherwise.
  JAXFLASH_DEVICE bool is_settled() const { return settled_; }

  // Gives the weights at the present origins, or returns false and changes nothing else.
  template <class Element, int kColumns, class Keeps>
  JAXFLASH_DEVICE bool try_weights(const Fragment<kColumns>& scores, float factor, Keeps keeps,
                                   PackedFragment<Element, kColumns>& weights) {
    const float multiplier = factor * kLog2E;
    float sums[2];
    weigh(scores, multiplier, {origins_[0] * multiplier, origins_[1] * multiplier}, keeps, weights,
          sums);
    if (!__all_sync(kAllLanes, sums[0] <= kLargestSum && sums[1] <= kLargestSum)) return false;
    sums_[0] += sums[0];
    sums_[1] += sums[1];
    return true;
  }

  // Moves the origins that need it, calls `rescale(corrections)` with what earlier weights must be
  // multiplied by, and gives the weights.
  template <class Element, int kColumns, class Keeps, class Rescale>
  JAXFLASH_DEVICE void make_weights(Fragment<kColumns>& scores, float factor, Keeps keeps,
                                    Rescale rescale, PackedFragment<Element, kColumns>& weights) {
    const float multiplier = factor * kLog2E;
    float corrections[2];
    float exponents[2];
    float shifts[2];
    bool unsettled = false;
    const float tops[] = {row_maximum(scores, 0), row_maximum(scores, 1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old = origins_[half];
      const bool leaps = (tops[half] - old) * multiplier > kMargin;
      if (leaps || follows_ >> half & 1) origins_[half] = fmaxf(old, tops[half]);
      const bool seen = origins_[half] != -INFINITY;
      const float origin = seen ? origins_[half] : 0.0f;
      const bool large = fabsf(origin * multiplier) > kLargestFusedExponent;
      corrections[half] = fast_exp2((old - origin) * multiplier);
      exponents[half] = large ? 0.0f : origin * multiplier;
      shifts[half] = large ? origin : 0.0f;
      unsettled |= !seen || (leaps && old != -INFINITY);
    }
    if (__builtin_expect(__any_sync(kAllLanes, shifts[0] != 0 || shifts[1] != 0), false)) {
      scores.each([&](float& x, int half, int) { x -= shifts[half]; });
    }
    rescale(corrections);

    float sums[2];
    weigh(scores, multiplier, exponents, keeps, weights, sums);
    follows_ = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_[half] = __fmul_rn(sums_[half], corrections[half]) + sums[half];
      if (quad_any(sums[half] > kLargestSum || shifts[half] != 0)) follows_ |= 1 << half;
    }
    settled_ = !__any_sync(kAllLanes, unsettled || follows_);
  }

  // Writes the rows' lse, and gives what their weighted sums must be multiplied by.
  JAXFLASH_DEVICE void finish(const ForwardCall& call, const Place& place, float factor,
                              float keep_factor, float (&output_factors)[2]) const {
    const Shape& shape = call.attention.shape;
    const float sink = per_head(call.attention.score.sinks, shape, place.b, place.head, -INFINITY);
    const auto finished = [&](int half) {
      return finish_row<float, FastMath>(__fmul_rn(origins_[half], factor), quad_sum(sums_[half]),
                                         sink);
    };
    const FinishedRow<float> rows[] = {finished(0), finished(1)};
    const int half = lane_index() % 4;
    const int row = place.row + row_in_warp(half);
    if (half < 2 && row < shape.queries) {
      static_cast<float*>(call.lse)[shape.row_offset(place.b, place.head, row)] =
          half == 0 ? rows[0].lse : rows[1].lse;
    }
    output_factors[0] = rows[0].output_factor * keep_factor;
    output_factors[1] = rows[1].output_factor * keep_factor;
  }

 private:
  static constexpr float kMargin = 8;
  static constexpr float kLargestSum = 250;  // of a lane; safely below 2^kMargin

  template <int kColumns>
  JAXFLASH_DEVICE static float row_maximum(const Fragment<kColumns>& scores, int half) {
    float tops[4];  // independent chains
#pragma unroll
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      tops[slot % 4] = slot < 4 ? scores(half, slot) : fmaxf(tops[slot % 4], scores(half, slot));
    }
    return quad_max(fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3])));
  }

  template <class Element, int kColumns, class Keeps>
  JAXFLASH_DEVICE static void weigh(const Fragment<kColumns>& scores, float multiplier,
                                    const float (&exponents)[2], Keeps keeps,
                                    PackedFragment<Element, kColumns>& weights, float (&sums)[2]) {
    Fragment<kColumns> exact;
    exact.each([&](float& x, int half, int slot) {
      x = fast_exp2(fmaf(scores(half, slot), multiplier, -exponents[half]));
      sums[half] = slot == 0 ? x : sums[half] + x;
      if (!keeps(half, slot)) x = 0;
    });
    weights.assign(exact);
  }

  float origins_[2] = {-INFINITY, -INFINITY};  // as scores, without their factor
  float sums_[2] = {0, 0};                     // this lane's share
  int follows_ = 0;  // bit `half`: the origin must take the next maximum, however near
  bool settled_ = false;
};

}  // namespace jaxflash::cuda
