// A fragment of dot products, as the score rule takes it.
#pragma once

#include "core/score_rule.h"
#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/tile/bias_tile.cuh"
#include "cuda/kernels/tile/fragment.cuh"
#include "cuda/kernels/tile/mods.cuh"

namespace jaxflash::cuda {

// A call's scalars in float32, so that no kernel converts a double.
struct Scalars : ScoreConstants<float> {
  float keep_factor;

  static Scalars of(const Attention& attention) {
    return {ScoreConstants::of(attention.score),
            static_cast<float>(attention.dropout.seeds ? attention.dropout.keep_factor : 1)};
  }

  JAXFLASH_DEVICE float scale_of(const Score& score, int b) const {
    return score.scale_of(b, scale);
  }

  // What dropout and the values' descale multiply an output by.
  JAXFLASH_DEVICE float gain_of(const Attention& attention, const TileCoord& coord) const {
    const Descales& descales = attention.score.value_descales;
    if (!descales.data) return keep_factor;
    return keep_factor * descales.of<float>(coord.b, attention.shape.key_head_of(coord.head));
  }
};

// What a thread's logits need besides the dot products. It holds for all tiles of the same rows of
// one head.
struct LogitTerms {
  float scale;
  HeadTerms<float> head;
  int64_t distances[2];  // of each half's first slot, in a tile that starts at column 0
  int64_t bias_plane;
  HeadLoads loads;

  JAXFLASH_DEVICE float distance_at(int tile_column, int half) const {
    return static_cast<float>(distances[half] + tile_column);
  }

  template <Side kSide, unsigned kOptions = kAnyOptions>
  JAXFLASH_DEVICE static LogitTerms of(const Attention& attention, const Scalars& scalars,
                                       const TileCoord& coord) {
    const ScoreRule<float, kOptions> rule(attention, scalars);
    LogitTerms terms{rule.template scale<kSide == Side::kQueries>(coord.b, coord.head)};
    if (rule.template has<kBias>())
      terms.bias_plane = attention.score.bias.plane_index(coord.b, coord.head);
    terms.head = rule.head_terms(coord.b, coord.head);
    if constexpr (kHasScoreMod) terms.loads = head_loads(attention.score, coord.b, coord.head);
    if (!rule.needs_distances()) return terms;
    const int last_row = attention.mask.tokens<kSide>().count - 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = smaller(coord.row + row_in_warp(half), last_row);
      terms.distances[half] = lane_column() - attention.mask.diagonal<kSide>(coord.b, row);
    }
    return terms;
  }
};

// A tile's terms, from a kernel that may have its bias on chip. `read` is then like `BiasTile`'s.
template <class Read>
struct TermsWithBias : LogitTerms {
  bool has_bias;
  Read read;

  JAXFLASH_DEVICE TermsWithBias(const LogitTerms& terms, bool has_bias, Read read)
      : LogitTerms(terms), has_bias(has_bias), read(read) {}
};

// The exponential multiplies anyway, so the rule's last factor is free.
template <class Element, Side kSide, int kColumns, class Terms, class OnSlope>
struct FragmentPairs {
  using Math = FastMath;
  static constexpr bool kDefersFactor = true;

  struct Pair {
    int half;
    int slot;
  };

  Fragment<kColumns>& scores;
  const Attention& attention;
  const Terms& terms;
  const TileCoord& coord;
  float factor;
  OnSlope on_slope;
  Fragment<kColumns>* mod_scores;

  JAXFLASH_DEVICE float scale() const { return factor; }

  JAXFLASH_DEVICE void each(auto visit) const {
    scores.each([&](float& x, int half, int slot) { visit(x, Pair{half, slot}); });
  }

  JAXFLASH_DEVICE void each_with_bias(auto visit) const {
    const Score& score = attention.score;
    const auto add = [&](auto bias, int half, int slot) {
      visit(scores(half, slot), static_cast<float>(bias));
    };
    if constexpr (!std::is_same_v<Terms, LogitTerms>) {  // NVRTC 12.1 gets a `requires` wrong.
      if (terms.has_bias) return terms.read(add);
    }
    if (score.bias_dtype == DType::kFloat32) {
      BiasTile<float, kSide, kColumns>(score.bias, terms.bias_plane, coord).read(add);
    } else {
      BiasTile<Element, kSide, kColumns>(score.bias, terms.bias_plane, coord).read(add);
    }
  }

  JAXFLASH_DEVICE const HeadTerms<float>& head_terms(Pair) const { return terms.head; }
  JAXFLASH_DEVICE float distance(Pair pair) const {
    return terms.distance_at(coord.column, pair.half) + slot_column(pair.slot);
  }
  JAXFLASH_DEVICE void take_slope(Pair pair, float slope) const {
    on_slope(slope, pair.half, pair.slot);
  }

  JAXFLASH_DEVICE void apply_score_mod(float by) const
    requires kHasScoreMod
  {
    if (mod_scores) {
      mod_scores->each(
          [&](float& x, int half, int slot) { x = __fmul_rn(scores(half, slot), by); });
    }
    cuda::apply_score_mod<kSide>(attention, coord, terms.loads, by, scores);
  }
};

struct IgnoreSlope {
  JAXFLASH_DEVICE void operator()(float, int, int) const {}
};

// Turns dot products into logits but for a positive factor, which it returns. It calls
// `on_slope(slope, half, slot)` if the logits have slopes, and leaves what a score function was
// given in `mod_scores`.
template <class Element, Side kSide, unsigned kOptions = kAnyOptions, int kColumns,
          class Terms = LogitTerms, class OnSlope = IgnoreSlope>
JAXFLASH_DEVICE float make_logits(const Attention& attention, const Scalars& scalars,
                                  const Terms& terms, const TileCoord& coord,
                                  Fragment<kColumns>& scores, OnSlope on_slope = {},
                                  Fragment<kColumns>* mod_scores = nullptr) {
  const float scale = kOptions == kAnyOptions ? terms.scale : scalars.scale;
  return ScoreRule<float, kOptions>(
      attention, scalars)(FragmentPairs<Element, kSide, kColumns, Terms, OnSlope>{
      scores, attention, terms, coord, scale, on_slope, mod_scores});
}

}  // namespace jaxflash::cuda
