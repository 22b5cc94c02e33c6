// The score rule, which every native back end calls: a pair's logit, its slope, and whether it is
// visible.
//
//   x = scale * q.k;   x = softcap * tanh(x / softcap);   x += bias - alibi_slope * |distance|
//   x = score_mod(x)
//
// The distance is a column less the row's `Mask::diagonal`. The cap comes first so that a large
// negative bias still hides a key.
//
// A new option gets a bit in `Option` and a stage in `ScoreRule`. No fast path can then drop it,
// since each names the options that it may ignore.
#pragma once

#include <type_traits>

#include "core/call.h"

namespace jaxflash {

// Whatever takes more than the dot products times a constant, under a mask of intervals and
// segments.
enum Option : unsigned {
  kTracedScale = 1,
  kExtremeScale = 2,  // one that fails `can_defer`
  kDescales = 4,
  kSoftcap = 8,
  kBias = 16,
  kAlibi = 32,
  kMaskArray = 64,
  kDropout = 128,
  kMaskMod = 256,
  kScoreMod = 512,
};

inline constexpr unsigned kAnyOptions = ~0u;
inline constexpr unsigned kScaleOptions = kTracedScale | kExtremeScale | kDescales;

// A GPU kernel with functions is compiled at run time, for a call whose options are known.
#ifdef JAXFLASH_CALL_OPTIONS
inline constexpr unsigned kPossibleOptions = JAXFLASH_CALL_OPTIONS;
inline constexpr unsigned kCertainOptions = JAXFLASH_CALL_OPTIONS;
#else
inline constexpr unsigned kPossibleOptions = ~(kMaskMod | kScoreMod);
inline constexpr unsigned kCertainOptions = 0;
#endif
inline constexpr bool kHasMaskMod = kCertainOptions & kMaskMod;
inline constexpr bool kHasScoreMod = kCertainOptions & kScoreMod;

// Whether a kernel may take maxima and hide keys first, and multiply by `factor` afterwards.
template <class Real>
JAXFLASH_INLINE bool can_defer(Real factor) {
  return factor > Real{1e-10f} && factor < Real{1e10f};
}

JAXFLASH_INLINE bool has_option(const Attention& attention, Option option) {
  const Score& score = attention.score;
  switch (option) {
    case kTracedScale:
      return score.scales;
    case kExtremeScale:
      return !can_defer(score.scale);
    case kDescales:
      return score.score_descales.data || score.value_descales.data;
    case kSoftcap:
      return score.softcap != 0;
    case kBias:
      return score.bias.data;
    case kAlibi:
      return score.alibi_slopes;
    case kMaskArray:
      return attention.mask.array.data;
    case kDropout:
      return attention.dropout.seeds;
    case kMaskMod:
      return attention.mask.mod;
    case kScoreMod:
      return attention.score.mod;
  }
  return false;
}

// A call's options, but for those in `ignored`.
JAXFLASH_INLINE unsigned options_of(const Attention& attention, unsigned ignored = 0) {
  unsigned options = 0;
  for (unsigned bit = 1; bit != 0; bit <<= 1) {
    if (has_option(attention, static_cast<Option>(bit))) options |= bit;
  }
  return options & ~ignored;
}

// Score's numbers in the real type.
template <class Real>
struct ScoreConstants {
  Real scale;
  Real softcap;
  Real inverse_softcap;

  JAXFLASH_INLINE static ScoreConstants of(const Score& score) {
    const auto softcap = static_cast<Real>(score.softcap);
    return {static_cast<Real>(score.scale), softcap, softcap == 0 ? 0 : 1 / softcap};
  }
};

// What the rule needs for one query head, which a kernel may keep from tile to tile.
template <class Value>
struct HeadTerms {
  Value alibi_slope;
};

// Which of a tile's pairs may be hidden inside their rows' intervals.
struct Doubts {
  bool segments;
  bool mask_array;
};

// `kOptions` are those that a kernel is compiled for: none, one that the call is known to have, or
// any, as branches. Each stage takes a whole tile, so an absent option costs one branch at most.
//
// A back end passes its tile as `pairs`, which has these members. A "value" is a Real or a vector.
//
//   Math                      static `multiply` (never fused), `multiply_add`, `divide`, `abs`
//                             and `tanh`
//   kDefersFactor             whether the caller can multiply by a last factor, at no cost
//   scale()                   the dot products' factor
//   each(visit)               calls `visit(value&, pair)`, where `pair` is its own kind of index
//   each_with_bias(visit)     calls `visit(value&, bias)`
//   head_terms(pair), distance(pair)
//   take_slope(pair, slope)   gets the logit's derivative by the scaled dot product, unless it is 1
//
// A back end that runs users' functions (core/program.h) also has `has_score_mod()` and
// `apply_score_mod()`, or `apply_score_mod(factor)` if it multiplies first. It takes their
// derivative itself, between the softmax's and the bias's.
template <class Real, unsigned kOptions = kAnyOptions>
class ScoreRule {
 public:
  JAXFLASH_INLINE ScoreRule(const Attention& attention, const ScoreConstants<Real>& constants)
      : attention_(attention), constants_(constants) {}

  template <Option kOption>
  JAXFLASH_INLINE bool has() const {
    if constexpr (kOptions != kAnyOptions) return kOptions == kOption;
    if constexpr (kCertainOptions != 0) return kCertainOptions & kOption;
    if constexpr (kOption == kSoftcap) return constants_.softcap != 0;  // with no double
    return has_option(attention_, kOption);
  }
  JAXFLASH_INLINE bool needs_distances() const { return has<kAlibi>(); }
  JAXFLASH_INLINE bool has_slopes() const { return has<kSoftcap>(); }

  // The dot products' factor. The backward pass has no descales.
  template <bool kMayDescale = true>
  JAXFLASH_INLINE Real scale(int b, int head) const {
    const Score& score = attention_.score;
    if constexpr (kOptions != kAnyOptions) return constants_.scale;
    const Real scale = score.scale_of(b, constants_.scale);
    if (!kMayDescale || !score.score_descales.data) return scale;
    return scale * score.score_descales.of<Real>(b, attention_.shape.key_head_of(head));
  }

  // `read(array)` gives a value from a real [B,N] array.
  template <class Value, class Read>
  JAXFLASH_INLINE HeadTerms<Value> head_terms(Read read) const {
    HeadTerms<Value> terms{};
    if (has<kAlibi>()) terms.alibi_slope = read(attention_.score.alibi_slopes);
    return terms;
  }
  JAXFLASH_INLINE HeadTerms<Real> head_terms(int b, int head) const {
    return head_terms<Real>(
        [&](const void* array) { return per_head<Real>(array, attention_.shape, b, head, 0); });
  }

  // Turns dot products into logits but for a positive factor, which it returns. That is 1 unless
  // `kDefersFactor`. Every rounding is spelt out, so that both passes get the same bits.
  template <class Pairs>
  JAXFLASH_KERNEL_INLINE Real operator()(Pairs&& pairs) const {
    using Math = typename std::decay_t<Pairs>::Math;
    constexpr bool kDefers = std::decay_t<Pairs>::kDefersFactor;
    Real factor = pairs.scale();
    const auto apply_factor = [&] {
      pairs.each([by = factor](auto& x, auto) { x = Math::multiply(x, by); });
      factor = 1;
    };
    if (!kDefers && factor != 1) apply_factor();

    if (has<kSoftcap>()) {
      pairs.each([&pairs, inner = factor * constants_.inverse_softcap](auto& x, auto pair) {
        x = Math::tanh(x * inner);
        pairs.take_slope(pair, softcap_slope<Math>(x));
      });
      factor = constants_.softcap;
    }

    if (has<kBias>()) {
      pairs.each_with_bias(
          [factor](auto& x, auto bias) { x = Math::multiply_add(x, factor, bias); });
      factor = 1;
    }

    if (kDefers ? kOptions == kAnyOptions && !can_defer(factor) : factor != 1) apply_factor();

    if (has<kAlibi>()) {
      pairs.each([&pairs, factor](auto& x, auto pair) {
        auto slope = pairs.head_terms(pair).alibi_slope;
        if constexpr (kDefers) slope = Math::divide(slope, factor);
        x = Math::multiply_add(-slope, Math::abs(pairs.distance(pair)), x);
      });
    }

    if constexpr (requires { pairs.apply_score_mod(factor); }) {
      pairs.apply_score_mod(factor);
      factor = 1;
    } else if constexpr (requires { pairs.apply_score_mod(); }) {
      if (pairs.has_score_mod()) {
        if (kDefers || factor != 1) apply_factor();
        pairs.apply_score_mod();
      }
    }
    return factor;
  }

  // For a kernel that takes it later, from what the softcap alone has left.
  template <class Math, class Value>
  JAXFLASH_KERNEL_INLINE static Value softcap_slope(Value tanh) {
    return Math::multiply_add(-tanh, tanh, Real{1});
  }

  // Hides pairs inside their rows' `Mask::interval`. It needs no scores, so a kernel can work it
  // out while it waits for them. Here `pairs` has:
  //
  //   keep_by_segments(sees)          hides each pair unless `sees(row's id, column's id)`
  //   keep_by_elements(array, sees)   likewise with `sees(element)`, of an array of bytes
  //   keep_by_mask_mod()              if its back end runs users' functions
  template <class Pairs>
  JAXFLASH_KERNEL_INLINE static void hide(const Mask& mask, Doubts doubts, Pairs&& pairs) {
    if (doubts.segments) pairs.keep_by_segments([](auto a, auto b) { return same_segment(a, b); });
    if (kOptions & kPossibleOptions & kMaskArray && doubts.mask_array) {
      pairs.keep_by_elements(mask.array, [](auto element) { return element != 0; });
    }
    if constexpr (requires { pairs.keep_by_mask_mod(); }) pairs.keep_by_mask_mod();
  }

 private:
  const Attention& attention_;
  const ScoreConstants<Real> constants_;
};

}  // namespace jaxflash
