// The tangent pass's arithmetic on a fragment. core/call.h has the formulas.
//
// A weight `p * (ds - mean)` is rounded to 16 bits, so the mean must come off before that, but it
// is known only after the last key. Each step therefore takes off the mean so far. Where that
// moves, the earlier steps' sum follows by a multiple of their own `p v`.
#pragma once

#include "cuda/kernels/tile/logits.cuh"
#include "cuda/kernels/tile/statistics.cuh"
#include "cuda/kernels/tile/visibility.cuh"

namespace jaxflash::cuda {

// A warp's rows, from the start of an item to its end. A "tangent" lacks the call's scale.
template <class Element, bool kGeneral, int kColumns, int kValueSize>
class TangentRows {
  static constexpr Side kSide = Side::kQueries;

 public:
  using Scores = Fragment<kColumns>;
  using Weights = PackedFragment<Element, kColumns>;
  using Sums = Fragment<kValueSize>;

  JAXFLASH_DEVICE void start(const BackwardCall& call, const TileCoord& coord) {
    // This pass has no deltas, and reads none.
    statistics_.load(call, static_cast<const float*>(call.lse), coord, coord.row + row_in_warp(0),
                     8);
    statistics_.settle();
#pragma unroll
    for (int half = 0; half < 2; ++half) masses_[half] = moments_[half] = means_[half] = 0;
  }

  // Turns the dot products into probabilities, and their tangents into the logits'. It calls
  // `hide(scores)`, and `await_tangents()` before it reads those.
  template <class Hide, class Await>
  JAXFLASH_DEVICE void find_probabilities(const BackwardCall& call, const Scalars& scalars,
                                          const TileCoord& coord, bool is_partial, Hide hide,
                                          Await await_tangents, Scores& scores,
                                          Scores& tangents) const {
    const Attention& attention = call.attention;
    float factor = scalars.scale;
    Scores mod_scores;
    LogitTerms terms{};
    if constexpr (kGeneral) {
      await_tangents();
      terms = LogitTerms::of<kSide>(attention, scalars, coord);
      const auto on_slope = [&](float slope, int half, int slot) { tangents(half, slot) *= slope; };
      factor = make_logits<Element, kSide>(attention, scalars, terms, coord, scores, on_slope,
                                           &mod_scores);
    }
    hide(scores);
    restore_probabilities(scores, factor, RowStatistics{statistics_, call, coord});
    if constexpr (!kGeneral) await_tangents();
    if (kGeneral || is_partial) {  // A hidden pair's tangent need not be finite.
      tangents.each([&](float& x, int half, int slot) { x = scores(half, slot) == 0 ? 0.0f : x; });
    }
    // A function of one number has the same derivative in both modes.
    if constexpr (kHasScoreMod)
      differentiate_score_mod<kSide>(call, coord, terms.loads, mod_scores, tangents);
  }

  // Gives a step's weights, after dropout. The caller then adds `centered v + weights dv` to
  // `tangent_sums`, and `weights v` to `value_sums`.
  JAXFLASH_DEVICE void weigh(const Attention& attention, const Scalars& scalars,
                             const TileCoord& coord, Scores& probabilities, Scores& tangents,
                             Sums& tangent_sums, const Sums& value_sums, Weights& weights,
                             Weights& centered) {
    probabilities.each([&](float p, int half, int slot) {
      masses_[half] += p;
      moments_[half] = fmaf(p, tangents(half, slot), moments_[half]);
    });
    const float scale = scale_of(attention, scalars, coord);
    move_means({quad_sum(masses_[0]), quad_sum(masses_[1])}, scale, tangent_sums, value_sums);
    tangents.each([&](float& x, int half, int slot) {
      x = (x - means_[half]) * scale * probabilities(half, slot);
    });
    weights.assign(probabilities);
    centered.assign(tangents);
    if (kGeneral && kPossibleOptions & kDropout && attention.dropout.seeds) {
      const FragmentDropout<kSide> dropout(attention, coord);
      const auto keeps = [&](int half, int slot) { return dropout.keeps(half, slot); };
      weights.keep_only(keeps);
      centered.keep_only(keeps);
    }
  }

  // Writes both results. The probabilities' own sum takes out the rounding of the lse.
  JAXFLASH_DEVICE void finish(const TangentCall& call, const Scalars& scalars,
                              const TileCoord& coord, Sums& tangent_sums, const Sums& value_sums) {
    const Attention& attention = call.backward.attention;
    const float scale = scale_of(attention, scalars, coord);
    const float gain = kGeneral ? scalars.keep_factor : 1.0f;
    float totals[2];
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      totals[half] = quad_sum(masses_[half]) + sink_share(call.backward, coord, half);
      factors[half] = totals[half] == 0 ? 0.0f : __fdividef(gain, totals[half]);
    }
    move_means(totals, scale, tangent_sums, value_sums);
    store_rows<Element>(tangent_sums, factors, call.output_tangent, coord.b, coord.head, coord.row);
    const int half = lane_index() % 2;
    const int row = coord.row + row_in_warp(half);
    if (lane_index() % 4 < 2 && row < attention.shape.queries) {
      static_cast<float*>(call.lse_tangent)[attention.shape.row_offset(coord.b, coord.head, row)] =
          scale * (half == 0 ? means_[0] : means_[1]);
    }
  }

 private:
  JAXFLASH_DEVICE static float scale_of(const Attention& attention, const Scalars& scalars,
                                        const TileCoord& coord) {
    return kGeneral ? scalars.scale_of(attention.score, coord.b) : scalars.scale;
  }

  // The sink's probability. Its logit has no tangent.
  JAXFLASH_DEVICE static float sink_share(const BackwardCall& call, const TileCoord& coord,
                                          int half) {
    const Shape& shape = call.attention.shape;
    const float sink = per_head(call.attention.score.sinks, shape, coord.b, coord.head, -INFINITY);
    if (fabsf(sink) == INFINITY) return sink > 0;
    const int row = smaller(coord.row + row_in_warp(half), shape.queries - 1);
    const int64_t index = shape.row_offset(coord.b, coord.head, row);
    const auto* const remainders = static_cast<const float*>(call.lse_remainder);
    const float exponent = sink - static_cast<const float*>(call.lse)[index];
    return FastMath::exp(exponent - (remainders ? remainders[index] : 0.0f));
  }

  // `totals` are the rows' probabilities so far.
  JAXFLASH_DEVICE void move_means(const float (&totals)[2], float scale, Sums& tangent_sums,
                                  const Sums& value_sums) {
    float moves[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float moment = quad_sum(moments_[half]);
      const float mean = totals[half] == 0 ? 0.0f : __fdividef(moment, totals[half]);
      moves[half] = (means_[half] - mean) * scale;
      means_[half] = mean;
    }
    tangent_sums.each(
        [&](float& x, int half, int slot) { x = fmaf(moves[half], value_sums(half, slot), x); });
  }

  QueryStatistics<2> statistics_;
  float masses_[2];   // this lane's share of the probabilities so far,
  float moments_[2];  // and of their products with the tangents
  float means_[2];
};

}  // namespace jaxflash::cuda
