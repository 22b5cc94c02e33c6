// The forward pass in float32. Warpgroups take their softmax in turn, each under the other's
// products.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/sm90/float32/kernel.cuh"
#include "cuda/kernels/sm90/float32/products.cuh"

namespace jaxflash::cuda::sm90::float32 {

// A row's total is at least 1, so it needs none of a full division's call for rare cases.
struct FinishingMath : PreciseMath {
  JAXFLASH_DEVICE static float divide(float x, float y) {
    const float inverse = FastMath::divide(1, y);
    const float guess = x * inverse;
    return fmaf(fmaf(-guess, y, x), inverse, guess);
  }
};

// Of a thread's two rows.
struct RunningSoftmax {
  float maxima[2] = {-INFINITY, -INFINITY};
  float sums[2] = {};  // of this thread's columns

  // Turns logits into weights, and gives what earlier weights must be multiplied by.
  template <int kColumns>
  JAXFLASH_DEVICE void advance(Fragment<kColumns>& scores, float (&rescales)[2]) {
    float tops[] = {maxima[0], maxima[1]};
    scores.each([&](float x, int half, int) { tops[half] = fmaxf(tops[half], x); });
    float offsets[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float top = quad_max(tops[half]);
      offsets[half] = softmax_offset(top);
      rescales[half] = FastMath::exp(maxima[half] - offsets[half]);
      maxima[half] = top;
    }
    float tile_sums[2] = {};
    scores.each([&](float& x, int half, int) {
      x = FastMath::exp(x - offsets[half]);
      tile_sums[half] += x;
    });
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      sums[half] = fmaf(sums[half], rescales[half], tile_sums[half]);
    }
  }
};

template <int kWidth, bool kGeneral>
struct Forward : Block<Side::kQueries, kWidth, 2, kGeneral> {
  using Base = Block<Side::kQueries, kWidth, 2, kGeneral>;
  using Call = ForwardCall;
  using Queries = OwnTokens<Side::kQueries, kWidth, kWidth == 64 ? 3 : kGeneral ? 1 : 2>;

  struct Shared {
    Columns<kWidth> columns;
    typename Queries::Storage queries[Base::kGroups];
    typename Base::Steps steps;
  };

  JAXFLASH_DEVICE static void prefetch(const Call& call, const TileCoord& coord) {
    Base::prefetch_own(call.attention, call.attention.query, coord);
  }

  JAXFLASH_DEVICE static void consume_item(const Parameters<Call>& parameters, Shared& shared,
                                           const PingPongBarrier<Base::kGroups>& turn, int warp,
                                           unsigned& step) {
    const Attention& attention = parameters.call.attention;
    const Queries queries(
        Base::read_own(attention, attention.query, shared.steps.coord_of(step, warp)),
        shared.queries[warp / kGroupWarps], warp);
    const WarpSpans spans = shared.steps.spans_of(attention.mask, parameters.plan, step, warp);
    RunningSoftmax softmax;
    Fragment<kWidth> output;
    clear(output);

    for (bool last = false; !last; ++step) {
      typename Base::Scores scores, slopes;
      queries.start_dot_products(scores, shared.columns.wait(kHeads, step));
      const typename Base::Rules rules(attention, parameters.scalars, parameters.plan, shared.steps,
                                       spans, step, warp);
      last = rules.is_last();
      finish_products<0>(scores);
      shared.columns.release(kHeads, step);
      rules.make_logits(scores, slopes);

      turn.wait();
      pin(scores);
      float rescales[2];
      softmax.advance(scores, rescales);
      rules.drop(scores);
      auto weights = split_now(scores);
      add_weighted_sum(output, rescales, weights, shared.columns.wait(kValues, step),
                       [&] { turn.arrive(); });
      shared.columns.release(kValues, step);
    }
    finish(parameters, shared.steps.coord_of(step - 1, warp), softmax, output);
  }

 private:
  JAXFLASH_DEVICE static void finish(const Parameters<Call>& parameters, const TileCoord& coord,
                                     const RunningSoftmax& softmax,
                                     const Fragment<kWidth>& output) {
    const Call& call = parameters.call;
    const Shape& shape = call.attention.shape;
    const float sink = per_head(call.attention.score.sinks, shape, coord.b, coord.head, -INFINITY);
    const float sums[] = {quad_sum(softmax.sums[0]), quad_sum(softmax.sums[1])};
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const FinishedRow<float> finished =
          finish_row<float, FinishingMath>(softmax.maxima[half], sums[half], sink);
      factors[half] = finished.output_factor * parameters.scalars.keep_factor;
      const int query = coord.row + row_in_warp(half);
      if (query >= shape.queries || lane_column() != 0) continue;
      const int64_t offset = shape.row_offset(coord.b, coord.head, query);
      static_cast<float*>(call.lse)[offset] = finished.lse;
      if (call.max_logits) static_cast<float*>(call.max_logits)[offset] = softmax.maxima[half];
      if (call.lse_remainder) {
        static_cast<float*>(call.lse_remainder)[offset] = finished.lse_remainder;
      }
    }
    write_rows(output, factors, call.output, coord.b, coord.head, coord.row);
  }
};

}  // namespace jaxflash::cuda::sm90::float32
