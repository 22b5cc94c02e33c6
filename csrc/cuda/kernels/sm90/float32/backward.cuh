// The backward pass in float32: one launch owns keys, and another queries, unless the first adds up
// their gradient too. core/call.h has the formulas. Everything about a hidden pair may be NaN, so
// its zeros are selected.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/sm90/float32/kernel.cuh"
#include "cuda/kernels/sm90/float32/products.cuh"

namespace jaxflash::cuda::sm90::float32 {

// Of two queries.
struct alignas(8) Statistics {
  float offsets[2];     // see softmax_offset
  float remainders[2];  // the lse's, times -log2(e)
  float deltas[2];

  JAXFLASH_DEVICE static Statistics of(const Parameters<BackwardCall>& parameters,
                                       const TileCoord& coord, int first, int stride) {
    const BackwardCall& call = parameters.call;
    const Shape& shape = call.attention.shape;
    const auto* const remainders = static_cast<const float*>(call.lse_remainder);
    Statistics statistics{{INFINITY, INFINITY}};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i * stride >= shape.queries) continue;
      const int64_t index = shape.row_offset(coord.b, coord.head, first + i * stride);
      statistics.offsets[i] = softmax_offset(static_cast<const float*>(call.lse)[index]);
      if (remainders) statistics.remainders[i] = remainders[index] * -kLog2E;
      statistics.deltas[i] = parameters.delta[index];
    }
    return statistics;
  }

  JAXFLASH_DEVICE float probability(int i, float logit) const {
    return fast_exp2(fmaf(logit - offsets[i], kLog2E, remainders[i]));
  }
};

// Shared memory has room for two operands of only so many rows.
template <Side kSide, int kWidth, bool kGeneral>
struct Backward : Block<kSide, kWidth, kWidth == 64 ? 2 : 1, kGeneral> {
  using Call = BackwardCall;

  JAXFLASH_DEVICE static float scale_of(const Parameters<Call>& parameters, int b) {
    const Scalars& scalars = parameters.scalars;
    return kGeneral ? scalars.scale_of(parameters.call.attention.score, b) : scalars.scale;
  }

  // Padding gets zeros.
  JAXFLASH_DEVICE static void write_gradient(const Attention& attention, const TileCoord& coord,
                                             const Fragment<kWidth>& sums, float factor,
                                             const TokenArray& gradient, int head) {
    const int rows = attention.mask.tokens<kSide>().length(coord.b) - coord.row;
    write_rows(sums, {row_in_warp(0) < rows ? factor : 0, row_in_warp(1) < rows ? factor : 0},
               gradient, coord.b, head, coord.row);
  }
};

// A step has two halves of two products, and warpgroups take the arithmetic between those in turn.
// With `kIsFused` they take turns at the query's gradient instead, whose buffer they share.
template <int kWidth, bool kGeneral, bool kIsFused>
struct BackwardByKeys : Backward<Side::kKeys, kWidth, kGeneral> {
  using Base = Backward<Side::kKeys, kWidth, kGeneral>;
  using Own = OwnTokens<Side::kKeys, kWidth, 0>;
  static constexpr int kHelpers = 1;

  struct Unfused {};
  struct Fused {
    SharedTile<kGroupRows, Base::kColumns> score_gradients[kRanks];
  };
  struct Shared : std::conditional_t<kIsFused, Fused, Unfused> {
    typename Own::Storage own[kOperands][Base::kGroups];
    Columns<kWidth, kIsFused> columns;
    typename Base::Steps steps;
    Statistics statistics[Columns<kWidth>::kStages][Base::kColumns / 2];
  };

  JAXFLASH_DEVICE static void prefetch(const BackwardCall& call, const TileCoord& coord) {
    Base::prefetch_own(call.attention, call.attention.key, coord);
    Base::prefetch_own(call.attention, call.attention.value, coord);
  }

  // Brings each step's statistics.
  JAXFLASH_DEVICE static void help(const Parameters<BackwardCall>& parameters, Shared& shared) {
    const int pair = lane_index();
    for (unsigned step = 0; !(shared.steps.wait(step) & Step::kStop); ++step) {
      const TileCoord coord = shared.steps.coord_of(step);
      const Statistics statistics = Statistics::of(parameters, coord, coord.column + 2 * pair, 1);
      __syncwarp();
      shared.columns.accompany_heads(step, [&](int stage) {
        if (pair < Base::kColumns / 2) shared.statistics[stage][pair] = statistics;
      });
    }
  }

  JAXFLASH_DEVICE static void consume_item(const Parameters<BackwardCall>& parameters,
                                           Shared& shared,
                                           const PingPongBarrier<Base::kGroups>& turn, int warp,
                                           unsigned& step) {
    const BackwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    const TileCoord first = shared.steps.coord_of(step, warp);
    const Fragment<kWidth> key_rows = Base::read_own(attention, attention.key, first);
    const Fragment<kWidth> value_rows = Base::read_own(attention, attention.value, first);
    const Own keys(key_rows, shared.own[kHeads][warp / kGroupWarps], warp);
    const Own values(value_rows, shared.own[kValues][warp / kGroupWarps], warp);
    const WarpSpans spans = shared.steps.spans_of(attention.mask, parameters.plan, step, warp);
    Fragment<kWidth> key_gradient, value_gradient;
    clear(key_gradient);
    clear(value_gradient);
    const auto begin_arithmetic = [&] {
      if (!kIsFused) turn.wait();
    };
    const auto end_arithmetic = [&] {
      if (!kIsFused) turn.arrive();
    };

    for (bool last = false; !last; ++step) {
      typename Base::Scores scores, slopes;
      const auto& queries = shared.columns.wait(kHeads, step);
      keys.start_dot_products(scores, queries);
      const typename Base::Rules rules(attention, parameters.scalars, parameters.plan, shared.steps,
                                       spans, step, warp);
      last = rules.is_last();
      const Statistics* const statistics =
          shared.statistics[step % Columns<kWidth>::kStages] + lane_column() / 2;
      const auto of_slot = [&](int slot) -> const Statistics& {
        return statistics[slot_column(slot) / 2];
      };
      finish_products<0>(scores);
      rules.make_logits(scores, slopes);

      begin_arithmetic();
      pin(scores);
      scores.each([&](float& x, int, int slot) { x = of_slot(slot).probability(slot % 2, x); });
      rules.hide(scores, 0.0f);
      typename Base::Scores kept = scores;
      rules.apply_slopes(scores, slopes);
      rules.drop(kept);
      auto weights = split_now(kept);

      const auto& cotangents = shared.columns.wait(kValues, step);
      add_weighted_sum(value_gradient, {1, 1}, weights, cotangents, end_arithmetic);
      typename Base::Scores gradients;
      values.start_dot_products(gradients, cotangents);
      finish_products<0>(gradients);
      shared.columns.release(kValues, step);

      begin_arithmetic();
      pin(gradients);
      rules.drop_and_scale(gradients);
      gradients.each([&](float& x, int half, int slot) {
        x = scores(half, slot) * (x - of_slot(slot).deltas[slot % 2]);
      });
      rules.hide(gradients, 0.0f);
      auto pieces = split_now(gradients);
      if constexpr (kIsFused) add_to_queries(parameters, shared, turn, warp, step, pieces, keys);

      add_weighted_sum(key_gradient, {1, 1}, pieces, queries, end_arithmetic);
      shared.columns.release(kHeads, step);
    }
    const TileCoord coord = shared.steps.coord_of(step - 1, warp);
    const int head = coord.head / parameters.schedule.query_heads;
    Base::write_gradient(attention, coord, key_gradient, Base::scale_of(parameters, coord.b),
                         call.key_gradient, head);
    Base::write_gradient(attention, coord, value_gradient, parameters.scalars.keep_factor,
                         call.value_gradient, head);
  }

 private:
  // Adds the share of this warpgroup's keys. Only a factor in shared memory can be transposed.
  JAXFLASH_DEVICE static void add_to_queries(const Parameters<BackwardCall>& parameters,
                                             Shared& shared,
                                             const PingPongBarrier<Base::kGroups>& turn, int warp,
                                             unsigned step,
                                             const FragmentPieces<Base::kColumns>& pieces,
                                             const Own& keys) {
    const int first_row = warp % kGroupWarps * kWarpRows;
    turn.wait();
#pragma unroll
    for (int rank = 0; rank < kRanks; ++rank) {
      shared.score_gradients[rank].store(pieces.ranks[rank], first_row);
    }
    fence_proxy();
    synchronize_group(warp / kGroupWarps);
    Fragment<kWidth> sums;
    keys.start_transposed_sum(sums, shared.score_gradients);
    const TileCoord coord = shared.steps.coord_of(step);
    const int length = parameters.call.attention.mask.queries.length(coord.b);
    finish_products<0>(sums);
    turn.arrive();
    add_rows(sums, Base::scale_of(parameters, coord.b), parameters.call.query_gradient, coord.b,
             coord.head, coord.column + first_row, length);
  }
};

// Gives the query's gradient, the bias's and the scale's, whichever the call has.
template <int kWidth, bool kGeneral>
struct BackwardByQueries : Backward<Side::kQueries, kWidth, kGeneral> {
  using Base = Backward<Side::kQueries, kWidth, kGeneral>;
  using Own = OwnTokens<Side::kQueries, kWidth, kGeneral ? 0 : 1>;

  struct Shared {
    Columns<kWidth> columns;
    typename Own::Storage own[kOperands][Base::kGroups];
    typename Base::Steps steps;
  };

  JAXFLASH_DEVICE static void prefetch(const BackwardCall& call, const TileCoord& coord) {
    Base::prefetch_own(call.attention, call.attention.query, coord);
    Base::prefetch_own(call.attention, call.output_cotangent, coord);
  }

  JAXFLASH_DEVICE static void consume_item(const Parameters<BackwardCall>& parameters,
                                           Shared& shared,
                                           const PingPongBarrier<Base::kGroups>& turn, int warp,
                                           unsigned& step) {
    const BackwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    const TileCoord first = shared.steps.coord_of(step, warp);
    const Fragment<kWidth> query_rows = Base::read_own(attention, attention.query, first);
    const Fragment<kWidth> cotangent_rows = Base::read_own(attention, call.output_cotangent, first);
    const Statistics statistics = Statistics::of(parameters, first, first.row + row_in_warp(0), 8);
    __syncwarp();
    const Own queries(query_rows, shared.own[kHeads][warp / kGroupWarps], warp);
    const Own cotangents(cotangent_rows, shared.own[kValues][warp / kGroupWarps], warp);
    const WarpSpans spans = shared.steps.spans_of(attention.mask, parameters.plan, step, warp);
    Fragment<kWidth> query_gradient;
    clear(query_gradient);

    for (bool last = false; !last; ++step) {
      typename Base::Scores scores, slopes, gradients;
      const auto& keys = shared.columns.wait(kHeads, step);
      const auto& values = shared.columns.wait(kValues, step);
      queries.start_dot_products(scores, keys);
      cotangents.start_dot_products(gradients, values);
      const typename Base::Rules rules(attention, parameters.scalars, parameters.plan, shared.steps,
                                       spans, step, warp);
      last = rules.is_last();
      finish_products<0>(scores, gradients);
      shared.columns.release(kValues, step);
      rules.make_logits(scores, slopes);

      turn.wait();
      pin(scores);
      rules.drop_and_scale(gradients);
      gradients.each([&](float& x, int half, int slot) {
        x = statistics.probability(half, scores(half, slot)) * (x - statistics.deltas[half]);
      });
      if (kGeneral && call.bias_gradient.data) {
        rules.hide(gradients, 0.0f);
        BiasTile<float, Side::kQueries, Base::kColumns>(call.bias_gradient, rules.coord())
            .add(gradients);
        __syncwarp();
      }
      rules.apply_slopes(gradients, slopes);
      rules.hide(gradients, 0.0f);
      auto pieces = split_now(gradients);
      add_weighted_sum(query_gradient, {1, 1}, pieces, keys, [&] { turn.arrive(); });
      shared.columns.release(kHeads, step);
    }
    const TileCoord coord = shared.steps.coord_of(step - 1, warp);
    if (call.scale_gradient) write_scale_gradient(call, coord, query_gradient);
    if (!call.query_gradient.data) return;
    Base::write_gradient(attention, coord, query_gradient, Base::scale_of(parameters, coord.b),
                         call.query_gradient, coord.head);
  }

 private:
  // `sums` are the query's gradient but for the scale.
  JAXFLASH_DEVICE static void write_scale_gradient(const BackwardCall& call, const TileCoord& coord,
                                                   const Fragment<kWidth>& sums) {
    const Attention& attention = call.attention;
    float shares[2] = {};
    Base::read_own(attention, attention.query, coord).each([&](float x, int half, int slot) {
      // A query that sees nothing may hold anything.
      if (sums(half, slot) != 0) shares[half] = fmaf(x, sums(half, slot), shares[half]);
    });
    const int length = attention.mask.queries.length(coord.b);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float share = quad_sum(shares[half]);
      const int query = coord.row + row_in_warp(half);
      if (query >= attention.shape.queries || lane_column() != 0) continue;
      const int64_t offset = attention.shape.row_offset(coord.b, coord.head, query);
      static_cast<float*>(call.scale_gradient)[offset] = query < length ? share : 0;
    }
  }
};

}  // namespace jaxflash::cuda::sm90::float32
