// The backward pass's arithmetic on a fragment. core/call.h has the formulas.
#pragma once

#include "cuda/kernels/tile/logits.cuh"
#include "cuda/kernels/tile/statistics.cuh"
#include "cuda/kernels/tile/visibility.cuh"

namespace jaxflash::cuda {

// With every option, turns `cotangents` from dp into ds if `kCotangents`, and `scores` into p,
// after dropout if `kWeights`. `hide(fragment, filler)` masks one. It also adds to the bias's
// gradient, if the launch has one.
template <class Element, Side kSide, bool kCotangents, bool kWeights, int kColumns,
          class Statistics, class Hide>
JAXFLASH_DEVICE void differentiate(const BackwardCall& call, const Plan& plan,
                                   const Scalars& scalars, const TileCoord& coord,
                                   const auto& terms, const Statistics& statistics, Hide hide,
                                   Fragment<kColumns>& scores, Fragment<kColumns>& cotangents) {
  const Attention& attention = call.attention;
  // The bias comes after the cap, so a launch for its gradient leaves the cap's slope out.
  const bool for_bias = kCotangents && kPossibleOptions & kBias && call.bias_gradient.data;
  const bool drops = kPossibleOptions & kDropout && attention.dropout.seeds;

  FragmentBits<kColumns> kept;
  if (drops) {
    kept = {};
    const FragmentDropout<kSide> dropout(attention, coord);
    scores.each([&](float, int half, int slot) {
      const bool keep = dropout.keeps(half, slot);
      if (kWeights && keep) kept.set(half, slot);
      if (kCotangents) cotangents(half, slot) *= keep ? scalars.keep_factor : 0.0f;
    });
  }
  if constexpr (kCotangents) {
    cotangents.each([&](float& x, int half, int slot) { x -= statistics.delta(half, slot); });
  }
  // A score function needs the logits' own cotangents, so the cap's slopes wait for it.
  Fragment<kColumns> mod_scores;
  Fragment<kColumns> slopes;
  const auto on_slope = [&](float slope, int half, int slot) {
    if (kHasScoreMod) {
      slopes(half, slot) = slope;
    } else if (kCotangents && !for_bias) {
      cotangents(half, slot) *= slope;
    }
  };
  const float factor =
      make_logits<Element, kSide>(attention, scalars, terms, coord, scores, on_slope, &mod_scores);
  hide(scores, -INFINITY);
  restore_probabilities(scores, factor, statistics);
  if constexpr (kCotangents) {
    cotangents.each([&](float& x, int half, int slot) { x *= scores(half, slot); });
  }
  // Most calls skip all this in one branch. Each costs Hopper 2%, in its instruction cache.
  if (kHasScoreMod || plan.zeroes_hidden_pairs || for_bias) {
    if (plan.zeroes_hidden_pairs) {
      if constexpr (kWeights) hide(scores, 0.0f);
      if constexpr (kCotangents) hide(cotangents, 0.0f);
    }
    if constexpr (kHasScoreMod && kCotangents) {
      differentiate_score_mod<kSide>(call, coord, terms.loads, mod_scores, cotangents);
      if (kCertainOptions & kSoftcap && !for_bias) {
        cotangents.each([&](float& x, int half, int slot) { x *= slopes(half, slot); });
      }
    }
    if (for_bias) {
      BiasTile<float, kSide, kColumns>(call.bias_gradient, coord).add(cotangents);
    }
  }
  if (kWeights && drops) kept.fill_others(scores, 0.0f);
}

// The same with no option.
template <bool kCotangents, bool kWeights, int kColumns, class Statistics, class Hide>
JAXFLASH_DEVICE void differentiate_plain(const Plan& plan, const Scalars& scalars,
                                         const Statistics& statistics, Hide hide,
                                         Fragment<kColumns>& scores,
                                         Fragment<kColumns>& cotangents) {
  hide(scores, -INFINITY);
  restore_probabilities(scores, scalars.scale, statistics);
  if constexpr (kCotangents) {
    cotangents.each([&](float& x, int half, int slot) {
      x = scores(half, slot) * (x - statistics.delta(half, slot));
    });
  }
  if (__builtin_expect(plan.zeroes_hidden_pairs, false)) {
    if constexpr (kWeights) hide(scores, 0.0f);
    if constexpr (kCotangents) hide(cotangents, 0.0f);
  }
}

// A query's dot product with its unscaled gradient, over that one's columns from `first_column`.
template <class Element, int kColumns>
JAXFLASH_DEVICE float find_scale_gradient(const Attention& attention, const TileCoord& coord,
                                          int half, const Fragment<kColumns>& gradient,
                                          int first_column = 0) {
  const int row = coord.row + row_in_warp(half);
  const int width = row < attention.mask.queries.length(coord.b) ? attention.query.width : 0;
  const Element* query =
      attention.query.at<Element>(coord.b, row, coord.head) + first_column + lane_column();
  float sum = 0;
#pragma unroll
  for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
    if (slot_column(slot) < width - first_column) {
      sum = fmaf(static_cast<float>(query[slot_column(slot)]), gradient(half, slot), sum);
    }
  }
  return quad_sum(sum);
}

// For a gradient that has all the columns.
template <class Element, int kHeadSize>
JAXFLASH_DEVICE void write_scale_gradient(const BackwardCall& call, const TileCoord& coord,
                                          const Fragment<kHeadSize>& gradient) {
  const Attention& attention = call.attention;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = coord.row + row_in_warp(half);
    const float sum = find_scale_gradient<Element>(attention, coord, half, gradient);
    if (lane_column() == 0 && row < attention.shape.queries) {
      const int64_t offset = attention.shape.row_offset(coord.b, coord.head, row);
      static_cast<float*>(call.scale_gradient)[offset] = sum;
    }
  }
}

}  // namespace jaxflash::cuda
