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

// With `kCached`, keys may be paged, tokens FP8, and the batch ragged. It takes every
// invariant call, so that all have the same tiles.
template <class Config, bool kCached>
struct ForwardOf {
  using Parameters = ForwardParameters;
  using Element = typename Config::Element;
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kBands = kRows / Config::kWarps / kWarpRows;

  using Output = Fragment<Config::kValueSize>;
  using Softmax = OnlineSoftmax<Element>;
  using Weights = PackedFragment<Element, kKeys>;

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries;
    SharedTile<kKeys, Config::kHeadSize> keys;
    SharedTile<kKeys, Config::kValueSize> values;
  };

  // Turns a band's dot products into weights. Returns the factor that makes logits of its scores.
  JAXFLASH_DEVICE static float weigh(const Parameters& parameters, const TileCoord& coord,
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

    const auto stored_rows = [&] {
      return kCached ? plan.rows_of(attention.mask, item.b)
                     : StoredRows{item.b, 0, attention.shape.queries};
    };
    const int length = attention.mask.queries.length(item.b);
    if constexpr (kCached) {
      const StoredRows rows = stored_rows();
      const int64_t first = int64_t{rows.batch} * attention.query.tokens + rows.first + item.row;
      shared.queries.template start_gathering<kThreads, Element>(
          attention.query, attention.dtype, item.head,
          [&](int row) { return row < length - item.row ? first + row : -1; });
    } else {
      shared.queries.template start_loading<kThreads>(attention.query, length, item.b, item.head,
                                                      item.row);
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

    Output output[kBands];
    clear_bands(output);
    float rounded_sums[kBands][2] = {};
    Softmax softmax[kBands];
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
      Weights weights[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        factor = weigh(parameters, coord_of(band, step.coord.column), step.flags, scores[band],
                       softmax[band], output[band], rounded_sums[band], weights[band]);
      }
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        add_row_sums(weights[band], rounded_sums[band]);
        if (kGeneral && attention.dropout.seeds) {
          const FragmentDropout<kSide> dropout(attention, coord_of(band, step.coord.column));
          weights[band].keep_only([&](int half, int slot) { return dropout.keeps(half, slot); });
        }
      }
      add_product<Element, kKeys>(output, left(weights), right<Along::kRows>(shared.values));
      step = next;
    }
    finish_copies();  // the queries', if there was no step

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const TileCoord coord = coord_of(band, 0);
      float factors[2];
      const StoredRows rows = stored_rows();
      const float gain = kGeneral ? parameters.scalars.gain_of(attention, coord) : 1.0f;
      finish_rows(softmax[band], parameters.call, rows, coord, factor,
                  {gain * softmax[band].unrounding(0, rounded_sums[band][0]),
                   gain * softmax[band].unrounding(1, rounded_sums[band][1])},
                  factors);
      store_rows<Element>(output[band], factors, parameters.call.output, rows, coord.head,
                          coord.row);
      if constexpr (!kCached || kIsInvariant) {
        store_remainders<Element>(output[band], factors, parameters.call.output_remainder, rows,
                                  coord.head, coord.row);
      }
    }
  }
};

template <class Config>
using Forward = ForwardOf<Config, false>;

}  // namespace jaxflash::cuda::sm80
