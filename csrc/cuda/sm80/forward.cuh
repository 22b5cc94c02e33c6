// The portable forward kernel.
//
// A block owns a tile of queries, and each warp some of its rows. Keys and values have one buffer
// each: the values arrive during the dot products, and the next keys during the weighted sum.
#pragma once

#include "cuda/sm80/mma.cuh"
#include "cuda/sm80/walk.cuh"
#include "cuda/tile/logits.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace jaxflash::cuda::sm80 {

struct ForwardParameters {
  ForwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
};

template <class Config>
struct Forward {
  using Parameters = ForwardParameters;
  using Element = typename Config::Element;
  static constexpr Side kSide = Side::kQueries;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kBands = kRows / Config::kWarps / kWarpRows;

  using Output = Fragment<Config::kValueSize>;
  using Weights = PackedFragment<Element, kKeys>;

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries;
    SharedTile<kKeys, Config::kHeadSize> keys;
    SharedTile<kKeys, Config::kValueSize> values;
  };

  // Turns a band's dot products into weights. Returns the factor that makes logits of its scores.
  JAXFLASH_DEVICE static float weigh(const Parameters& parameters, const Place& place, int flags,
                                     Fragment<kKeys>& scores, OnlineSoftmax& softmax,
                                     Output& output, Weights& weights) {
    const Attention& attention = parameters.call.attention;
    float factor = parameters.scalars.scale;
    if constexpr (kGeneral) {
      const auto terms = LogitTerms::of<kSide>(attention, parameters.scalars, place);
      factor = make_logits<Element, kSide>(attention.score, parameters.scalars, terms, place,
                                           scores, [](float, int, int) {});
    }
    hide<kGeneral>(attention.mask, parameters.plan, place, flags, scores);

    const auto keep_all = [](int, int) { return true; };
    if (!softmax.is_settled() || !softmax.try_weights(scores, factor, keep_all, weights)) {
      const auto rescale = [&](const float (&corrections)[2]) {
        output.each([&](float& x, int half, int) { x *= corrections[half]; });
      };
      softmax.make_weights(scores, factor, keep_all, rescale, weights);
    }
    if (kGeneral && attention.dropout.seeds) {
      const FragmentDropout<kSide> dropout(attention, place);
      weights.keep_only([&](int half, int slot) { return dropout.keeps(half, slot); });
    }
    return factor;
  }

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    Walk<kSide, kRows, kKeys, kGeneral> walk(attention.mask, parameters.plan, parameters.schedule);
    const Place item = walk.item();
    const int own_row = warp_index() * kBands * kWarpRows;
    const auto place_of = [&](int band, int column) {
      return Place{item.b, item.head, item.row + own_row + band * kWarpRows, column};
    };

    shared.queries.template start_loading<kThreads>(
        attention.query, attention.mask.queries.length(item.b), item.b, item.head, item.row);
    const KeyLoader<kThreads> start_loading(attention, item);
    Step step = walk.next();
    start_loading(shared.keys, attention.key, step);

    Output output[kBands];
    clear_bands(output);
    OnlineSoftmax softmax[kBands];
    float factor = parameters.scalars.scale;
    while (!(step.flags & Step::kStop)) {
      finish_loading();
      start_loading(shared.values, attention.value, step);
      const Step next = walk.next();
      Fragment<kKeys> scores[kBands];
      multiply<Element, Config::kHeadSize>(scores, left<Along::kWidth>(shared.queries, own_row),
                                           right<Along::kWidth>(shared.keys));

      finish_loading();
      start_loading(shared.keys, attention.key, next);
      Weights weights[kBands];
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        factor = weigh(parameters, place_of(band, step.place.column), step.flags, scores[band],
                       softmax[band], output[band], weights[band]);
      }
      add_product<Element, kKeys>(output, left(weights), right<Along::kRows>(shared.values));
      step = next;
    }
    finish_copies();  // the queries', if there was no step

#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const Place place = place_of(band, 0);
      float factors[2];
      softmax[band].finish(parameters.call, place, factor, parameters.scalars.keep_factor, factors);
      store_rows<Element>(output[band], factors, parameters.call.output, place.b, place.head,
                          place.row);
    }
  }
};

}  // namespace jaxflash::cuda::sm80
