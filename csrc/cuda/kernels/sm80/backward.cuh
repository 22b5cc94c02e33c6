// The portable backward kernels. In both, a fragment's rows are queries.
#pragma once

#include "cuda/kernels/sm80/config.h"
#include "cuda/kernels/sm80/kernel.cuh"
#include "cuda/kernels/sm80/key_loader.cuh"
#include "cuda/kernels/sm80/mma.cuh"
#include "cuda/kernels/tile/dq_accumulator.cuh"
#include "cuda/kernels/tile/gradients.cuh"
#include "cuda/kernels/tile/tile_iterator.cuh"

namespace jaxflash::cuda::sm80 {

struct BackwardParameters {
  BackwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
  const float* delta;

  JAXFLASH_DEVICE QueryStatistics<2> statistics_at(const TileCoord& coord) const {
    QueryStatistics<2> statistics;
    statistics.load(call, delta, coord, coord.row + row_in_warp(0), 8);
    return statistics;
  }

  // For a step of a block that owns keys. Its flags speak for the keys' spans, and a query's may
  // have holes where those have none.
  JAXFLASH_DEVICE int flags_by_query(const Step& step) const {
    return step.flags | (plan.query_spans ? Step::kCompareSegments : 0);
  }
};

// Turns a band's `cotangents` from dp into ds, and its `scores` into p, after dropout if
// `kWeights`.
template <class Config, bool kWeights, int kColumns>
JAXFLASH_DEVICE void differentiate_band(const BackwardParameters& parameters,
                                        const TileCoord& coord, int flags,
                                        const QueryStatistics<2>& rows, Fragment<kColumns>& scores,
                                        Fragment<kColumns>& cotangents) {
  const Attention& attention = parameters.call.attention;
  const RowStatistics statistics{rows, parameters.call, coord};
  const auto hide_in = [&](Fragment<kColumns>& fragment, float filler) {
    hide<Config::kGeneral>(attention.mask, parameters.plan, coord, flags, fragment, filler);
  };
  if constexpr (Config::kGeneral) {
    const auto terms = LogitTerms::of<Side::kQueries>(attention, parameters.scalars, coord);
    differentiate<typename Config::Element, Side::kQueries, true, kWeights>(
        parameters.call, parameters.plan, parameters.scalars, coord, terms, statistics, hide_in,
        scores, cotangents);
  } else {
    differentiate_plain<true, kWeights>(parameters.plan, parameters.scalars, statistics, hide_in,
                                        scores, cotangents);
  }
}

// Writes a warp's part of a gradient, which `Patches` shares out.
template <class Element, class Gradient>
JAXFLASH_DEVICE void write_patch(const typename Gradient::Sums& sums, float factor,
                                 const TokenArray& result, const TileCoord& coord, int warp) {
  if (!Gradient::has_one(warp)) return;
#pragma unroll
  for (int band = 0; band < Gradient::kBands; ++band) {
    store_rows<Element>(sums[band], {factor, factor}, result, coord.b, coord.head,
                        coord.row + Gradient::row(warp, band), Gradient::column(warp));
  }
}

// A block owns keys. Each step has two phases, with p and ds in shared memory between them, so that
// every product can be shared among the warps in its own best way:
//
//   p = softmax(q k^T),  dp = do v^T;      dv += p^T do,  dk += ds^T q,  dq += ds k
template <class Config>
struct BackwardByKeys {
  static constexpr char kHeader[] = "cuda/kernels/sm80/backward.cuh";
  using Parameters = BackwardParameters;
  using Element = typename Config::Element;
  static constexpr Side kSide = Side::kKeys;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kKeys;
  static constexpr int kQueries = Config::kQueries;
  static constexpr int kHeadSize = Config::kHeadSize;
  static constexpr int kValueSize = Config::kValueSize;
  static constexpr int kStages = Config::kStages;

  using Scores = Patches<kQueries, kRows, Config::kWarps, 16>;
  using KeyGradient = Patches<kRows, kHeadSize, Config::kWarps>;
  using ValueGradient = Patches<kRows, kValueSize, Config::kWarps>;
  using QueryGradient = Patches<kQueries, kHeadSize, Config::kWarps, 16>;
  static_assert(Scores::kCount == Config::kWarps);

  struct Stage {
    SharedTile<kQueries, kHeadSize> queries;
    SharedTile<kQueries, kValueSize> cotangents;
  };

  struct Shared {
    SharedTile<kRows, kHeadSize> keys;
    SharedTile<kRows, kValueSize> values;
    Stage stages[kStages];
    SharedTile<kQueries, kRows> weights;
    SharedTile<kQueries, kRows> score_gradients;
  };

  JAXFLASH_DEVICE static void start_loading(const BackwardCall& call, Stage& stage,
                                            const Step& step) {
    if (step.flags & Step::kStop) return;
    const auto [b, head, _, query] = step.coord;
    const int length = call.attention.mask.queries.length(b);
    stage.queries.template start_loading<kThreads>(call.attention.query, length, b, head, query);
    stage.cotangents.template start_loading<kThreads>(call.output_cotangent, length, b, head,
                                                      query);
  }

  JAXFLASH_DEVICE static void find_score_gradients(const Parameters& parameters, Shared& shared,
                                                   const Stage& stage, const Step& step, int warp) {
    const auto coord_of = [&](int band) {
      const TileCoord& tile = step.coord;
      return TileCoord{tile.b, tile.head, tile.column + Scores::row(warp, band),
                       tile.row + Scores::column(warp)};
    };
    QueryStatistics<2> statistics[Scores::kBands];
#pragma unroll
    for (int band = 0; band < Scores::kBands; ++band)
      statistics[band] = parameters.statistics_at(coord_of(band));

    typename Scores::Sums scores;
    typename Scores::Sums cotangents;
    multiply<Element, kHeadSize>(scores, left<Along::kWidth>(stage.queries, Scores::row(warp)),
                                 right<Along::kWidth>(shared.keys, Scores::column(warp)));
    multiply<Element, kValueSize>(cotangents,
                                  left<Along::kWidth>(stage.cotangents, Scores::row(warp)),
                                  right<Along::kWidth>(shared.values, Scores::column(warp)));

    const int flags = parameters.flags_by_query(step);
#pragma unroll
    for (int band = 0; band < Scores::kBands; ++band) {
      statistics[band].settle();
      differentiate_band<Config, true>(parameters, coord_of(band), flags, statistics[band],
                                       scores[band], cotangents[band]);
      const int row = Scores::row(warp, band);
      shared.weights.template store<Element>(scores[band], row, Scores::column(warp));
      shared.score_gradients.template store<Element>(cotangents[band], row, Scores::column(warp));
    }
  }

  // `sums += scores^T @ tokens`, for this warp's patch.
  template <class Gradient, class Tokens>
  JAXFLASH_DEVICE static void add_transposed(typename Gradient::Sums& sums,
                                             const SharedTile<kQueries, kRows>& scores,
                                             const Tokens& tokens, int warp) {
    if (!Gradient::has_one(warp)) return;
    add_product<Element, kQueries>(sums, left<Along::kRows>(scores, Gradient::row(warp)),
                                   right<Along::kRows>(tokens, Gradient::column(warp)));
  }

  JAXFLASH_DEVICE static void add_query_gradient(const BackwardCall& call, const Shared& shared,
                                                 const TileCoord& tile, int warp) {
    if (!call.query_accumulator || !QueryGradient::has_one(warp)) return;
    typename QueryGradient::Sums sums;
    const int column = QueryGradient::column(warp);
    multiply<Element, kRows>(sums,
                             left<Along::kWidth>(shared.score_gradients, QueryGradient::row(warp)),
                             right<Along::kRows>(shared.keys, column));
    const int pieces = (call.attention.shape.head_size - column) / 8;
#pragma unroll
    for (int band = 0; band < QueryGradient::kBands; ++band) {
      float4* const run =
          accumulator_run(call, tile.b, tile.head, tile.column + QueryGradient::row(warp, band));
      if (!run) break;
#pragma unroll
      for (int piece = 0; piece < QueryGradient::kColumns / 8; ++piece) {
        if (piece < pieces) add_to_piece(run, column / 8 + piece, sums[band].registers + 4 * piece);
      }
    }
  }

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    const BackwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    TileIterator<kSide, kRows, kQueries, Config::kGeneral> tiles(attention.mask, parameters.plan,
                                                                 parameters.schedule);
    TileCoord item = tiles.item();
    const int warp = warp_index();

    const int key_head = attention.shape.key_head_of(item.head);
    const int length = attention.mask.keys.length(item.b);
    shared.keys.template start_loading<kThreads>(attention.key, length, item.b, key_head, item.row);
    shared.values.template start_loading<kThreads>(attention.value, length, item.b, key_head,
                                                   item.row);
    Step step = tiles.next();
    start_loading(call, shared.stages[0], step);

    typename KeyGradient::Sums key_gradient;
    typename ValueGradient::Sums value_gradient;
    clear_bands(key_gradient);
    clear_bands(value_gradient);
    for (unsigned count = 0; !(step.flags & Step::kStop); ++count) {
      Stage& stage = shared.stages[count % kStages];
      const Step next = tiles.next();
      finish_loading();
      if (kStages > 1) start_loading(call, shared.stages[(count + 1) % kStages], next);
      find_score_gradients(parameters, shared, stage, step, warp);
      __syncthreads();
      add_transposed<ValueGradient>(value_gradient, shared.weights, stage.cotangents, warp);
      add_transposed<KeyGradient>(key_gradient, shared.score_gradients, stage.queries, warp);
      if (kStages == 1) {  // The last product needs no stage, and hides the loads.
        __syncthreads();
        start_loading(call, stage, next);
      }
      add_query_gradient(call, shared, step.coord, warp);
      step = next;
    }
    finish_copies();  // the keys' and the values', if there was no step

    item.head /= parameters.schedule.query_heads;
    write_patch<Element, KeyGradient>(key_gradient,
                                      parameters.scalars.scale_of(attention.score, item.b),
                                      call.key_gradient, item, warp);
    write_patch<Element, ValueGradient>(value_gradient, parameters.scalars.keep_factor,
                                        call.value_gradient, item, warp);
  }
};

// A block owns queries, and each warp one band of them. As in the forward pass, keys and values
// have one buffer each, and one arrives while the other is in use.
template <class Config>
struct BackwardByQueries {
  static constexpr char kHeader[] = "cuda/kernels/sm80/backward.cuh";
  using Parameters = BackwardParameters;
  using Element = typename Config::Element;
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static_assert(kRows == Config::kWarps * kWarpRows);

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries;
    SharedTile<kRows, Config::kValueSize> cotangents;
    SharedTile<kKeys, Config::kHeadSize> keys;
    SharedTile<kKeys, Config::kValueSize> values;
  };

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    const BackwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    TileIterator<kSide, kRows, kKeys, Config::kGeneral> tiles(attention.mask, parameters.plan,
                                                              parameters.schedule);
    TileCoord coord = tiles.item();
    const int queries = attention.mask.queries.length(coord.b);
    shared.queries.template start_loading<kThreads>(attention.query, queries, coord.b, coord.head,
                                                    coord.row);
    shared.cotangents.template start_loading<kThreads>(call.output_cotangent, queries, coord.b,
                                                       coord.head, coord.row);
    const KeyLoader<kThreads> start_loading(attention, coord);
    Step step = tiles.next();
    start_loading(shared.values, attention.value, step);

    const int own_row = warp_index() * kWarpRows;
    coord.row += own_row;
    QueryStatistics<2> statistics = parameters.statistics_at(coord);
    statistics.settle();
    Fragment<Config::kHeadSize> gradient[1];
    clear_bands(gradient);
    while (!(step.flags & Step::kStop)) {
      finish_loading();
      start_loading(shared.keys, attention.key, step);
      const Step next = tiles.next();
      Fragment<kKeys> cotangents[1];
      multiply<Element, Config::kValueSize>(cotangents,
                                            left<Along::kWidth>(shared.cotangents, own_row),
                                            right<Along::kWidth>(shared.values));

      finish_loading();
      start_loading(shared.values, attention.value, next);
      Fragment<kKeys> scores[1];
      multiply<Element, Config::kHeadSize>(scores, left<Along::kWidth>(shared.queries, own_row),
                                           right<Along::kWidth>(shared.keys));
      coord.column = step.coord.column;
      differentiate_band<Config, false>(parameters, coord, step.flags, statistics, scores[0],
                                        cotangents[0]);
      PackedFragment<Element, kKeys> score_gradients[1];
      score_gradients[0].assign(cotangents[0]);
      add_product<Element, kKeys>(gradient, left(score_gradients),
                                  right<Along::kRows>(shared.keys));
      step = next;
    }
    finish_copies();  // the queries' and the cotangents', if there was no step

    if (call.query_gradient.data) {
      const float scale = parameters.scalars.scale_of(attention.score, coord.b);
      store_rows<Element>(gradient[0], {scale, scale}, call.query_gradient, coord.b, coord.head,
                          coord.row);
    }
    if (Config::kGeneral && call.scale_gradient)
      write_scale_gradient<Element>(call, coord, gradient[0]);
  }
};

}  // namespace jaxflash::cuda::sm80
