// The online softmax of a thread's two rows.
//
// A weight is `exp(logit - shift)`. Any shift gives the same quotient, so it need not follow the
// running maximum: it stays where the first keys put it until a weight would leave its type's
// range. So tiles need no maximum and no rescaling, and their sums, which are wanted anyway, prove
// it afterwards.
//
// No weight is then exactly 1, and the rounding of a leading one would scale the whole output. So
// outputs are divided by the sum of the rounded weights, which each kernel takes in its own
// cheapest way, and only the lse has the exact ones.
//
// A warp takes the careful route as a whole, but when a row's shift moves depends on that row
// alone. So no bit of a result depends on other queries, or on keys that its own does not see. The
// one exception is polynomial_softcap.cuh, which a warpgroup uses only if all its rows allow.
#pragma once

#include "core/call.h"
#include "core/softmax.h"
#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda {

// `exp2(x * c - m * c)` takes one fused multiply-add, but carries the rounding of `m * c` into the
// exponent. Past this size of `m * c`, kernels subtract first: otherwise huge logits overflow.
inline constexpr float kLargestFusedExponent = 4096.0f;

// Of this lane's share of a row.
template <int kColumns>
JAXFLASH_DEVICE float own_maximum(const Fragment<kColumns>& scores, int half) {
  float tops[4];  // independent chains
#pragma unroll
  for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
    tops[slot % 4] = slot < 4 ? scores(half, slot) : fmaxf(tops[slot % 4], scores(half, slot));
  }
  return fmaxf(fmaxf(tops[0], tops[1]), fmaxf(tops[2], tops[3]));
}

// `exponents(half, slot, offset)` is an element's logit times log2(e), plus `offset`.
template <int kColumns>
struct LinearExponents {
  const Fragment<kColumns>& scores;
  float multiplier;

  JAXFLASH_DEVICE float operator()(int half, int slot, float offset) const {
    return fmaf(scores(half, slot), multiplier, offset);
  }
};

template <int kColumns>
JAXFLASH_DEVICE LinearExponents<kColumns> linear_exponents(const Fragment<kColumns>& scores,
                                                           float factor) {
  return {scores, factor * kLog2E};
}

// Logits are `factor` times the scores. `keeps(half, slot)` says which weights dropout leaves, and
// is asked only if `kDrops`.
template <class Element, bool kDrops = false>
class OnlineSoftmax {
 public:
  static constexpr bool kKnowsMaxima = kFindsMaxima;

  // Whether `try_weights` is likely to succeed.
  JAXFLASH_DEVICE bool is_settled() const {
    return __all_sync(kAllLanes, fminf(limits_[0], limits_[1]) > 0);
  }

  // Whether each row's lse so far is above `range.x`, and its shift below `range.y`. Both are
  // times log2(e).
  JAXFLASH_DEVICE bool lies_in(float2 range, float factor) const {
    const auto holds = [&](int half) {
      const float shift = shifts_[half] * (factor * kLog2E);
      return (sum(half) >= fast_exp2(range.x - shift)) & (shift <= range.y);
    };
    return holds(0) & holds(1);
  }

  // Until `make_weights` has run, `try_weights` also fails on a logit above `ceiling`, likewise.
  JAXFLASH_DEVICE void lower_limits(float ceiling, float factor) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      limits_[half] = fminf(limits_[half], fast_exp2(ceiling - shifts_[half] * (factor * kLog2E)));
    }
  }

  // Gives the weights at the present shifts, or returns false and changes nothing else. It tries
  // only if `tries`.
  //
  // Whatever happens, it calls `midway()` in one place: after the first `kEarly` slots'
  // exponentials, and before it writes any weight.
  template <int kEarly, class Exponents, int kColumns, class Keeps, class Midway>
  JAXFLASH_DEVICE bool try_weights(bool tries, Exponents exponents, float factor, Keeps keeps,
                                   Midway midway, PackedFragment<Element, kColumns>& weights) {
    const float multiplier = factor * kLog2E;
    const float offsets[] = {-shifts_[0] * multiplier, -shifts_[1] * multiplier};
    Fragment<kColumns> exact;
    Sums sums;
    constexpr bool kIsLinear = std::is_same_v<Exponents, LinearExponents<kColumns>>;
    if constexpr (kFindsMaxima && kIsLinear) {
      if (tries) note_maxima(exponents.scores);
    }
    if (kEarly > 0 && __builtin_expect(tries, true)) {
      weigh<0, kEarly>(exponents, offsets, keeps, exact, sums);
    } else if (kEarly > 0) {  // Left undefined, they would hold registers all the time.
      exact.each([&](float& x, int, int slot) {
        if (slot < kEarly) asm volatile("mov.b32 %0, 0;" : "=f"(x));
      });
    }
    midway();
    if (__builtin_expect(!tries, false)) return false;
    weigh<kEarly, kColumns / 4>(exponents, offsets, keeps, exact, sums);
    weights.assign(exact);
    if (!__all_sync(kAllLanes, sums.all[0] <= limits_[0] && sums.all[1] <= limits_[1]))
      return false;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_.all[half] += sums.all[half];
      if constexpr (kFindsMaxima && !kIsLinear) {
        maxima_[half] = fmaxf(maxima_[half],
                              shifts_[half] + __fdividef(__log2f(sums.heaviest[half]), multiplier));
      }
      if (kDrops) sums_.dropped[half] += sums.dropped[half];
    }
    return true;
  }

  // Moves the shifts that need it, calls `rescale(corrections)` with what earlier weights must be
  // multiplied by, and gives the weights.
  template <int kColumns, class Keeps, class Rescale>
  JAXFLASH_DEVICE void make_weights(Fragment<kColumns>& scores, float factor, Keeps keeps,
                                    Rescale rescale, PackedFragment<Element, kColumns>& weights) {
    const float multiplier = factor * kLog2E;
    float corrections[2];
    float offsets[2];
    float subtrahends[2];
    const float own_tops[] = {own_maximum(scores, 0), own_maximum(scores, 1)};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float old = shifts_[half];
      const float top = quad_max(own_tops[half]);
      maxima_[half] = fmaxf(maxima_[half], top);
      const float wanted = shift_for(top, own_tops[half], multiplier);
      const bool fits = fast_exp2((top - old) * multiplier) <= kSlack * limits_[half];
      shifts_[half] = fits ? old : fmaxf(old, wanted);
      const bool seen = shifts_[half] != -INFINITY;
      const float shift = seen ? shifts_[half] : 0.0f;
      const float logit = __fmul_rn(shift, factor);
      const bool large = fabsf(shift * multiplier) > kLargestFusedExponent;
      corrections[half] = fast_exp2((__fmul_rn(old, factor) - logit) * kLog2E);
      offsets[half] = large ? 0.0f : -shift * multiplier;
      subtrahends[half] = large ? logit : 0.0f;
      if (kIsInvariant && top == -INFINITY) continue;
      limits_[half] = seen && !large ? limit_at(offsets[half]) : kUnsettled;
    }
    float multipliers[] = {multiplier, multiplier};
    if (__builtin_expect(__any_sync(kAllLanes, subtrahends[0] != 0 || subtrahends[1] != 0),
                         false)) {
      // Each logit is rounded as the backward pass will round it.
      scores.each([&](float& x, int half, int) {
        x = __fmul_rn(x, subtrahends[half] != 0 ? factor : 1.0f) - subtrahends[half];
      });
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (subtrahends[half] != 0) multipliers[half] = kLog2E;
      }
    }
    rescale(corrections);

    Sums sums;
    Fragment<kColumns> exact;
    const auto exponents = [&](int half, int slot, float offset) {
      return fmaf(scores(half, slot), multipliers[half], offset);
    };
    weigh<0, kColumns / 4>(exponents, offsets, keeps, exact, sums);
    weights.assign(exact);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums_.all[half] = __fmul_rn(sums_.all[half], corrections[half]) + sums.all[half];
      if (kDrops) {
        sums_.dropped[half] =
            __fmul_rn(sums_.dropped[half], corrections[half]) + sums.dropped[half];
      }
      if (quad_any(sums.all[half] > limits_[half])) limits_[half] = kUnsettled;
    }
  }

  // Both of those, for a loop with nothing to overlap. `sums` are the weighted sums so far, and
  // `rounded_sums` those of the weights.
  template <int kColumns, int kWidth>
  JAXFLASH_DEVICE void weigh_step(Fragment<kColumns>& scores, float factor, Fragment<kWidth>& sums,
                                  float (&rounded_sums)[2],
                                  PackedFragment<Element, kColumns>& weights) {
    const auto keep_all = [](int, int) { return true; };
    const auto linear = linear_exponents(scores, factor);
    if (is_settled() && try_weights<0>(true, linear, factor, keep_all, [] {}, weights)) return;
    const auto rescale = [&](const float (&corrections)[2]) {
      sums.each([&](float& x, int half, int) { x *= corrections[half]; });
      rounded_sums[0] *= corrections[0];
      rounded_sums[1] *= corrections[1];
    };
    make_weights(scores, factor, keep_all, rescale, weights);
  }

  JAXFLASH_DEVICE float shift(int half) const { return shifts_[half]; }
  JAXFLASH_DEVICE float sum(int half) const { return quad_sum(sums_.all[half]); }
  JAXFLASH_DEVICE float max_logit(int half, float factor) const {
    return __fmul_rn(quad_max(maxima_[half]), factor);
  }

  // What a sum under the rounded weights must be multiplied by, to stand for one under the exact
  // weights. `rounded_sum` is that of a whole row's, as `try_weights` and `make_weights` gave them.
  JAXFLASH_DEVICE float unrounding(int half, float rounded_sum) const {
    const float total = rounded_sum + (kDrops ? quad_sum(sums_.dropped[half]) : 0.0f);
    const float exact = sum(half);
    return total == 0 ? 0.0f : __fdividef(exact, total);
  }

 private:
  struct Sums {  // of this lane's share
    float all[2] = {0, 0};
    float dropped[2] = {0, 0};
    float heaviest[2] = {0, 0};  // with `kFindsMaxima`, for exponents that are not linear
  };

  static constexpr bool kIsWide = std::is_same_v<Element, __nv_bfloat16>;  // in its range
  static constexpr float kUnsettled = -1;
  static constexpr float kSlack = 1.02f;  // for the roundings of a weight that is just in range

  // As integers, Hopper compares three scores in one instruction. That finds their maximum unless
  // all are negative, which matters only to a row that has seen nothing better.
  template <int kColumns>
  JAXFLASH_DEVICE void note_maxima(const Fragment<kColumns>& scores) {
    if (__any_sync(kAllLanes, fminf(maxima_[0], maxima_[1]) < 0)) {
      maxima_[0] = fmaxf(maxima_[0], own_maximum(scores, 0));
      maxima_[1] = fmaxf(maxima_[1], own_maximum(scores, 1));
      return;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int top = __float_as_int(maxima_[half]);
#pragma unroll
      for (int slot = 0; slot < kColumns / 4; ++slot)
        top = max(top, __float_as_int(scores(half, slot)));
      maxima_[half] = __int_as_float(top);
    }
  }

  // Where a shift moves, given a step's maximum and this lane's share of it. Distances are in
  // bits.
  JAXFLASH_DEVICE static float shift_for(float top, float own_top, float multiplier) {
    if constexpr (kIsWide) {
      // A causal tile's first rows start with a handful of keys, which may all be low.
      constexpr float kNearZero = 32;
      return top * multiplier > -kNearZero ? fmaxf(top, 0.0f) : top;
    } else {
      // Beside a key that leads by far, float16 would flush the others' weights to zero. Its own
      // then takes the range that is otherwise left for later keys.
      constexpr float kUsualLead = 10;
      constexpr float kMost = 14;
      const float others = -quad_max(own_top == -INFINITY ? -top : -own_top);
      const float lift = fminf((top - others) * multiplier - kUsualLead, kMost);
      const bool lifts =
          top > others && lift > 0 && fabsf(top * multiplier) < kLargestFusedExponent;
      return lifts ? top - __fdividef(lift, multiplier) : top;
    }
  }

  // What a lane's weights may add up to in one step. bfloat16 leaves the rest of its range to the
  // values. A logit is as precise as the shift, so a low one must move before they near zero.
  JAXFLASH_DEVICE static float limit_at(float offset) {
    constexpr float kMargin = 72;  // in bits
    if (!kIsWide) return 60000;
    return fast_exp2(offset > 0 ? fminf(offset / 2, kMargin) : kMargin);
  }

  // For the slots from `kBegin` to `kEnd`.
  template <int kBegin, int kEnd, class Exponents, class Keeps, int kColumns>
  JAXFLASH_DEVICE static void weigh(Exponents exponents, const float (&offsets)[2], Keeps keeps,
                                    Fragment<kColumns>& weights, Sums& sums) {
    weights.each([&](float& x, int half, int slot) {
      if (slot < kBegin || slot >= kEnd) return;
      x = fast_exp2(exponents(half, slot, offsets[half]));
      sums.all[half] = slot == 0 ? x : sums.all[half] + x;
      if constexpr (kFindsMaxima) sums.heaviest[half] = fmaxf(sums.heaviest[half], x);
      if (kDrops && !keeps(half, slot)) {
        sums.dropped[half] += x;
        x = 0;
      }
    });
  }

  float shifts_[2] = {-INFINITY, -INFINITY};  // as scores, without their factor
  // See `limit_at`. An unsettled row's shift takes the next maximum, however near.
  float limits_[2] = {kUnsettled, kUnsettled};
  float maxima_[2] = {-INFINITY, -INFINITY};  // of this lane's scores, with `kFindsMaxima`
  Sums sums_;
};

// Writes a warp's statistics, and gives what its weighted sums must be multiplied by, `gains`
// included.
template <class Softmax>
JAXFLASH_DEVICE void finish_rows(const Softmax& softmax, const ForwardCall& call,
                                 const StoredRows& stored, const TileCoord& coord, float factor,
                                 const float (&gains)[2], float (&output_factors)[2]) {
  const Shape& shape = call.attention.shape;
  const float sink = per_head(call.attention.score.sinks, shape, coord.b, coord.head, -INFINITY);
  const auto finished = [&](int half) {
    return finish_row<float, FastMath>(__fmul_rn(softmax.shift(half), factor), softmax.sum(half),
                                       sink);
  };
  const FinishedRow<float> rows[] = {finished(0), finished(1)};
  const int half = lane_index() % 2;
  const int row = coord.row + row_in_warp(half);
  const bool writes_lse = lane_index() % 4 < 2;  // The quad's other two lanes have the remainders.
  auto* const target = static_cast<float*>(writes_lse ? call.lse : call.lse_remainder);
  if (target && row < stored.count) {
    const float lse = half == 0 ? rows[0].lse : rows[1].lse;
    const float remainder = half == 0 ? rows[0].lse_remainder : rows[1].lse_remainder;
    target[shape.row_offset(stored.batch, coord.head, stored.first + row)] =
        writes_lse ? lse : remainder;
  }
  if constexpr (Softmax::kKnowsMaxima) {
    if (call.max_logits) {
      const float maxima[] = {softmax.max_logit(0, factor), softmax.max_logit(1, factor)};
      if (writes_lse && row < stored.count) {
        static_cast<float*>(
            call.max_logits)[shape.row_offset(stored.batch, coord.head, stored.first + row)] =
            half == 0 ? maxima[0] : maxima[1];
      }
    }
  }
  output_factors[0] = rows[0].output_factor * gains[0];
  output_factors[1] = rows[1].output_factor * gains[1];
}

}  // namespace jaxflash::cuda
