// The portable forward kernel for large heads. It takes dense, paged and ragged calls alike.
//
// Two warps share each band of queries. Each finds half of a step's dot products, takes the softmax
// of them all, and keeps half of the output's columns.
#pragma once

#include "cuda/kernels/sm80/forward.cuh"
#include "cuda/kernels/sm80/shared_scores.cuh"

namespace jaxflash::cuda::sm80 {

template <class Config>
struct LargeForward {
  static constexpr char kHeader[] = "cuda/kernels/sm80/large_forward.cuh";
  using Parameters = ForwardParameters;
  using Element = typename Config::Element;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kRows = Config::kQueries;
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kBands = kRows / kWarpRows;
  static constexpr int kWidth = Config::kValueSize * kBands / Config::kWarps;

  using Band = ForwardBand<Config, true, kWidth>;

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries;
    // The keys and the values. A latent cache's tiles are both, and take these in turn.
    SharedTile<kKeys, Config::kHeadSize> tokens[2];
    SharedScores<kRows, kKeys> scores;
  };

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    const Plan& plan = parameters.plan;
    if (blockIdx.x >= parameters.schedule.count(plan)) return;
    TileIterator<Side::kQueries, kRows, kKeys, true, true> tiles(attention.mask, plan,
                                                                 parameters.schedule);
    TileCoord coord = tiles.item();
    start_gathering_queries<Config>(parameters, coord, shared.queries);
    const KeyLoader<kThreads> loader(attention, coord);
    const auto start_loading = [&](int buffer, const TokenArray& array, const Step& step) {
      loader.template from_cache<Element>(shared.tokens[buffer], array, attention.key_dtype,
                                          attention.mask, plan, step);
    };
    Step step = tiles.next();
    start_loading(0, attention.key, step);

    const unsigned warp = warp_index();
    const int own_row = warp % kBands * kWarpRows;
    const int own_column = warp / kBands * kWidth;
    coord.row += own_row;
    typename Band::Output output[1];
    clear_bands(output);
    float rounded_sums[2] = {};
    typename Band::Softmax softmax;
    float factor = parameters.scalars.scale;
    const bool is_latent = attention.is_latent();
    for (int keys = 0; !(step.flags & Step::kStop); keys ^= is_latent) {
      const Step next = tiles.next();
      finish_loading();
      start_loading(keys ^ 1, attention.value, is_latent ? Step{next} : Step{step});
      shared.scores.template multiply<Element, Config::kWarps>(shared.queries, shared.tokens[keys],
                                                               attention.shape.head_size, warp);

      if (!is_latent) finish_copies();
      __syncthreads();  // The scores are whole.
      if (!is_latent) start_loading(0, attention.key, next);
      coord.column = step.coord.column;
      if (own_column < attention.shape.value_size) {
        Fragment<kKeys> scores;
        shared.scores.load(scores, own_row, 0);
        typename Band::Weights weights[1];
        factor = Band::weigh(parameters, coord, step.flags, scores, softmax, output[0],
                             rounded_sums, weights[0]);
        Band::sum_and_drop(attention, coord, weights[0], rounded_sums);
        add_product<Element, kKeys>(
            output, left(weights),
            right<Along::kRows>(shared.tokens[is_latent ? keys : 1], own_column));
      }
      step = next;
    }
    finish_copies();  // the queries', if there was no step

    coord.column = own_column;
    if (own_column < attention.shape.value_size)
      Band::write(parameters, coord, factor, softmax, output[0], rounded_sums);
  }
};

}  // namespace jaxflash::cuda::sm80
