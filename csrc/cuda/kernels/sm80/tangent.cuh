// The portable tangent kernel.
//
// It loads as the forward kernel does, with a tangent beside each tile. Two products that have the
// same right operand run as one, of twice the bands:
//
//   [dq; q] k^T,  and ds += q dk^T;        [centered; p] v,  and the first += p dv
#pragma once

#include "cuda/kernels/sm80/config.h"
#include "cuda/kernels/sm80/kernel.cuh"
#include "cuda/kernels/sm80/key_loader.cuh"
#include "cuda/kernels/sm80/mma.cuh"
#include "cuda/kernels/tile/tangents.cuh"
#include "cuda/kernels/tile/tile_iterator.cuh"

namespace jaxflash::cuda::sm80 {

// For any GPU.
constexpr Tiling tangent_tiling(HeadDims dims, bool general) {
  if (dims.head == 64) return general ? Tiling{4, 64, 64} : Tiling{4, 128, 32};
  if (dims.head == 128) return {8, 128, 32};
  return {4, 64, dims.head == 192 ? 32 : 16};
}

struct TangentParameters {
  TangentCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
};

template <class Config>
struct Tangent {
  using Parameters = TangentParameters;
  using Element = typename Config::Element;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kBands = kRows / Config::kWarps / kWarpRows;

  using Rows = TangentRows<Element, Config::kGeneral, kKeys, Config::kValueSize>;

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries, query_tangents;
    SharedTile<kKeys, Config::kHeadSize> keys, key_tangents;
    SharedTile<kKeys, Config::kValueSize> values, value_tangents;
  };

  // One left operand above another.
  JAXFLASH_DEVICE static auto stacked(auto upper, auto lower) {
    return [=](int row, int term, uint32_t (&words)[4]) {
      if (row < kBands * kWarpRows) return upper(row, term, words);
      lower(row - kBands * kWarpRows, term, words);
    };
  }

  // `add_product`, for the upper half of the bands.
  template <int kDepth, int kColumns>
  JAXFLASH_DEVICE static void add_to_upper(Fragment<kColumns> (&sums)[2 * kBands], auto left,
                                           auto right) {
    Fragment<kColumns> upper[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) upper[band] = sums[band];
    add_product<Element, kDepth>(upper, left, right);
#pragma unroll
    for (int band = 0; band < kBands; ++band) sums[band] = upper[band];
  }

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    const TangentCall& call = parameters.call;
    const Attention& attention = call.backward.attention;
    TileIterator<Side::kQueries, kRows, kKeys, Config::kGeneral> tiles(
        attention.mask, parameters.plan, parameters.schedule);
    const TileCoord item = tiles.item();
    const int own_row = warp_index() * kBands * kWarpRows;
    const auto coord_of = [&](int band, int column) {
      return TileCoord{item.b, item.head, item.row + own_row + band * kWarpRows, column};
    };

    const int length = attention.mask.queries.length(item.b);
    shared.queries.template start_loading<kThreads>(attention.query, length, item.b, item.head,
                                                    item.row);
    shared.query_tangents.template start_loading<kThreads>(call.query_tangent, length, item.b,
                                                           item.head, item.row);
    const KeyLoader<kThreads> start_loading(attention, item);
    const auto start_loading_keys = [&](const Step& step) {
      start_loading(shared.keys, attention.key, step);
      start_loading(shared.key_tangents, call.key_tangent, step);
    };
    Step step = tiles.next();
    start_loading_keys(step);

    Rows rows[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) rows[band].start(call.backward, coord_of(band, 0));
    typename Rows::Sums sums[2 * kBands];  // the tangents', and then the values'
    clear_bands(sums);
    while (!(step.flags & Step::kStop)) {
      finish_loading();
      start_loading(shared.values, attention.value, step);
      start_loading(shared.value_tangents, call.value_tangent, step);
      const Step next = tiles.next();
      typename Rows::Scores scores[2 * kBands];  // their tangents, and then themselves
      const auto queries = left<Along::kWidth>(shared.queries, own_row);
      multiply<Element, Config::kHeadSize>(
          scores, stacked(left<Along::kWidth>(shared.query_tangents, own_row), queries),
          right<Along::kWidth>(shared.keys));
      add_to_upper<Config::kHeadSize>(scores, queries, right<Along::kWidth>(shared.key_tangents));

      finish_loading();
      start_loading_keys(next);
      typename Rows::Weights weights[kBands], centered[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const TileCoord coord = coord_of(band, step.coord.column);
        const auto hide_in = [&](auto& fragment) {
          hide<Config::kGeneral>(attention.mask, parameters.plan, coord, step.flags, fragment);
        };
        rows[band].find_probabilities(
            call.backward, parameters.scalars, coord, step.flags & Step::kPartial, hide_in, [] {},
            scores[kBands + band], scores[band]);
        rows[band].weigh(attention, parameters.scalars, coord, scores[kBands + band], scores[band],
                         sums[band], sums[kBands + band], weights[band], centered[band]);
      }
      add_product<Element, kKeys>(sums, stacked(left(centered), left(weights)),
                                  right<Along::kRows>(shared.values));
      add_to_upper<kKeys>(sums, left(weights), right<Along::kRows>(shared.value_tangents));
      step = next;
    }
    finish_copies();  // the queries', if there was no step

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      rows[band].finish(call, parameters.scalars, coord_of(band, 0), sums[band],
                        sums[kBands + band]);
    }
  }
};

}  // namespace jaxflash::cuda::sm80
