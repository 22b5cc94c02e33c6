// A warp's part of one step, and core's rules for it at float32's full precision.
#pragma once

#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/item_tiles.cuh"
#include "cuda/kernels/tile/logits.cuh"

namespace jaxflash::cuda::sm90::float32 {

// Each logit is rounded by itself, as in the FMA kernels.
template <Side kSide, int kColumns, class OnSlope>
struct PrecisePairs : FragmentPairs<float, kSide, kColumns, LogitTerms, OnSlope> {
  using Math = FullMath;
  static constexpr bool kDefersFactor = false;
};

template <Side kSide, int kColumns, bool kGeneral>
class StepRules {
 public:
  using Scores = Fragment<kColumns>;

  // This needs no scores, so it can run under their products.
  template <class Steps>
  JAXFLASH_DEVICE StepRules(const Attention& attention, const Scalars& scalars, const Plan& plan,
                            const Steps& steps, WarpSpans spans, unsigned step, int warp)
      : attention_(attention),
        scalars_(scalars),
        coord_(steps.coord_of(step, warp)),
        flags_(in_uniform_register(steps.flags_of(step))) {
    if (is_partial()) visible_ = steps.visible(attention.mask, plan, spans, step, flags_, warp);
    if (!drops()) return;
    const FragmentDropout<kSide> dropout(attention, coord_);
    kept_ = {};
#pragma unroll
    for (int i = 0; i < Scores::kRegisters; ++i) {
      if (dropout.keeps(i % 2, i / 2)) kept_.set(i % 2, i / 2);
    }
  }

  JAXFLASH_DEVICE const TileCoord& coord() const { return coord_; }
  JAXFLASH_DEVICE bool is_last() const { return flags_ & Step::kLast; }

  // Turns dot products into logits, which are -inf where the pair is hidden.
  JAXFLASH_DEVICE void make_logits(Scores& scores, Scores& slopes) const {
    const auto on_slope = [&](float slope, int half, int slot) { slopes(half, slot) = slope; };
    const LogitTerms terms = LogitTerms::of<kSide, kOptions>(attention_, scalars_, coord_);
    rule()(PrecisePairs<kSide, kColumns, decltype(on_slope)>{
        {scores, attention_, terms, coord_, terms.scale, on_slope}});
    hide(scores, -INFINITY);
  }

  // `slopes` are what `make_logits` left.
  JAXFLASH_DEVICE void apply_slopes(Scores& scores, const Scores& slopes) const {
    if (!rule().has_slopes()) return;
    scores.each([&](float& x, int half, int slot) { x *= slopes(half, slot); });
  }

  JAXFLASH_DEVICE void hide(Scores& scores, float filler) const {
    if (is_partial()) visible_.fill_others(scores, filler);
  }

  // Dropout, but for its factor.
  JAXFLASH_DEVICE void drop(Scores& scores) const {
    if (drops()) kept_.fill_others(scores, 0.0f);
  }

  JAXFLASH_DEVICE void drop_and_scale(Scores& scores) const {
    if (!drops()) return;
    scores.each([&](float& x, int half, int slot) {
      x = kept_.has(half, slot) ? x * scalars_.keep_factor : 0.0f;
    });
  }

 private:
  static constexpr unsigned kOptions = kGeneral ? kAnyOptions : 0;

  JAXFLASH_DEVICE ScoreRule<float, kOptions> rule() const { return {attention_, scalars_}; }
  JAXFLASH_DEVICE bool is_partial() const { return flags_ & Step::kPartial; }
  JAXFLASH_DEVICE bool drops() const { return rule().template has<kDropout>(); }

  const Attention& attention_;
  const Scalars& scalars_;
  TileCoord coord_;
  int flags_;
  FragmentBits<kColumns> visible_;
  FragmentBits<kColumns> kept_;
};

}  // namespace jaxflash::cuda::sm90::float32
