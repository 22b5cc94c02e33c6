// The portable forward kernel.
//
// A block owns a tile of queries, and each warp some of its rows. Keys and values have one buffer
// each: the values arrive during the dot products, and the next keys during the weighted sum.
#pragma once

#include "cuda/kernels/sm80/config.h"
#include "cuda/kernels/sm80/kernel.cuh"
#include "cuda/kernels/sm80/key_loader.cuh"
#include "cuda/kernels/sm80/mma.cuh"
#include "cuda/kernels/tile/logits.cuh"
#include "cuda/kernels/tile/online_softmax.cuh"
#include "cuda/kernels/tile/remainders.cuh"
#include "cuda/kernels/tile/tile_iterator.cuh"

namespace jaxflash::cuda::sm80 {

struct ForwardParameters {
  ForwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
};

// What a warp does to a band of 16 queries, between and after the products. It keeps `kWidth`
// columns of their output.
template <class Config, bool kCached, int kWidth>
struct ForwardBand {
  using Element = typename Config::Element;
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kKeys = Config::kKeys;

  using Output = Fragment<kWidth>;
  using Softmax = OnlineSoftmax<Element>;
  using Weights = PackedFragment<Element, kKeys>;

  // Turns dot products into weights. Returns the factor that makes logits of its scores.
  JAXFLASH_DEVICE static float weigh(const ForwardParameters& parameters, const TileCoord& coord,
                                     int flags, Fragment<kKeys>& scores, Softmax& softmax,
                                     Output& output, float (&rounded_sums)[2], Weights& weights) {
    const Attention& attention = parameters.call.attention;
    float factor = parameters.scalars.scale;
    if constexpr (kGeneral) {
      const auto terms = LogitTerms::of<kSide>(attention, parameters.scalars, coord);
      factor = make_logits<Element, kSide>(attention, parameters.scalars, terms, coord, scores);
    }
    hide<kGeneral, kCached>(attention.mask, parameters.plan, coord, flags, scores);

    softmax.weigh_step(scores, factor, output, rounded_sums, weights);
    return factor;
  }

  // Adds the weights to their rows' sums, and then applies dropout.
  JAXFLASH_DEVICE static void sum_and_drop(const Attention& attention, const TileCoord& coord,
                                           Weights& weights, float (&rounded_sums)[2]) {
    add_row_sums(weights, rounded_sums);
    if (kGeneral && attention.dropout.seeds) {
      const FragmentDropout<kSide> dropout(attention, coord);
      weights.keep_only([&](int half, int slot) { return dropout.keeps(half, slot); });
    }
  }

  // `coord.column` is the output's first.
  JAXFLASH_DEVICE static void write(const ForwardParameters& parameters, const TileCoord& coord,
                                    float factor, const Softmax& softmax, const Output& output,
                                    const float (&rounded_sums)[2]) {
    const ForwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    const StoredRows rows = kCached ? parameters.plan.rows_of(attention.mask, coord.b)
                                    : StoredRows{coord.b, 0, attention.shape.queries};
    const float gain = kGeneral ? parameters.scalars.gain_of(attention, coord) : 1.0f;
    float factors[2];
    finish_rows(softmax, call, rows, coord, factor,
                {gain * softmax.unrounding(0, rounded_sums[0]),
                 gain * softmax.unrounding(1, rounded_sums[1])},
                factors);
    store_rows<Element>(output, factors, call.output, rows, coord.head, coord.row, coord.column);
    // Otherwise the kernel takes no call that has them.
    if constexpr (!kCached || kIsInvariant || Config::kValueSize > kLargestUsualHead) {
      store_remainders<Element>(output, factors, call.output_remainder, rows, coord.head, coord.row,
                                coord.column);
    }
  }
};

// Starts loading an item's queries, which may be FP8, or lie in a ragged batch.
template <class Config, class Tile>
JAXFLASH_DEVICE void start_gathering_queries(const ForwardParameters& parameters,
                                             const TileCoord& item, Tile& tile) {
  const Attention& attention = parameters.call.attention;
  const int length = attention.mask.queries.length(item.b);
  const StoredRows rows = parameters.plan.rows_of(attention.mask, item.b);
  const int64_t first = int64_t{rows.batch} * attention.query.tokens + rows.first + item.row;
  tile.template start_gathering<Config::kThreads, typename Config::Element>(
      attention.query, attention.dtype, item.head,
      [&](int row) { return row < length - item.row ? first + row : -1; });
}

// With `kCached`, keys may be paged, tokens FP8, and the batch ragged. It takes every
// invariant call, so that all have the same tiles.
template <class Config, bool kCached>
struct ForwardOf {
  static constexpr char kHeader[] = "cuda/kernels/sm80/forward.cuh";
  using Parameters = ForwardParameters;
  using Element = typename Config::Element;
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kBands = kRows / Config::kWarps / kWarpRows;

  using Band = ForwardBand<Config, kCached, Config::kValueSize>;

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries;
    SharedTile<kKeys, Config::kHeadSize> keys;
    SharedTile<kKeys, Config::kValueSize> values;
  };

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    const Plan& plan = parameters.plan;
    if (kCached && blockIdx.x >= parameters.schedule.count(plan)) return;
    TileIterator<kSide, kRows, kKeys, kGeneral, kCached> tiles(attention.mask, plan,
                                                               parameters.schedule);
    const TileCoord item = tiles.item();
    const int own_row = warp_index() * kBands * kWarpRows;
    const auto coord_of = [&](int band, int column) {
      return TileCoord{item.b, item.head, item.row + own_row + band * kWarpRows, column};
    };

    if constexpr (kCached) {
      start_gathering_queries<Config>(parameters, item, shared.queries);
    } else {
      shared.queries.template start_loading<kThreads>(
          attention.query, attention.mask.queries.length(item.b), item.b, item.head, item.row);
    }
    const KeyLoader<kThreads> loader(attention, item);
    const auto start_loading = [&](auto& tile, const TokenArray& array, const Step& step) {
      if constexpr (kCached) {
        loader.template from_cache<Element>(tile, array, attention.key_dtype, attention.mask, plan,
                                            step);
      } else {
        loader(tile, array, step);
      }
    };
    Step step = tiles.next();
    start_loading(shared.keys, attention.key, step);

    typename Band::Output output[kBands];
    clear_bands(output);
    float rounded_sums[kBands][2] = {};
    typename Band::Softmax softmax[kBands];
    float factor = parameters.scalars.scale;
    while (!(step.flags & Step::kStop)) {
      finish_loading();
      start_loading(shared.values, attention.value, step);
      const Step next = tiles.next();
      Fragment<kKeys> scores[kBands];
      multiply<Element, Config::kHeadSize>(scores, left<Along::kWidth>(shared.queries, own_row),
                                           right<Along::kWidth>(shared.keys));

      finish_loading();
      start_loading(shared.keys, attention.key, next);
      typename Band::Weights weights[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        factor =
            Band::weigh(parameters, coord_of(band, step.coord.column), step.flags, scores[band],
                        softmax[band], output[band], rounded_sums[band], weights[band]);
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        Band::sum_and_drop(attention, coord_of(band, step.coord.column), weights[band],
                           rounded_sums[band]);
      }
      add_product<Element, kKeys>(output, left(weights), right<Along::kRows>(shared.values));
      step = next;
    }
    finish_copies();  // the queries', if there was no step

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      Band::write(parameters, coord_of(band, 0), factor, softmax[band], output[band],
                  rounded_sums[band]);
    }
  }
};

template <class Config>
using Forward = ForwardOf<Config, false>;

}  // namespace jaxflash::cuda::sm80
