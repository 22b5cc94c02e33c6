// The portable backward kernel for large heads. A block owns keys or queries, and a step has three
// phases, with shared memory between them:
//
//   q k^T by half of the warps, and do v^T by the others;    p and ds;
//   dv += p^T do and dk += ds^T q, or else dq += ds k, with each warp keeping some columns
#pragma once

#include "cuda/kernels/sm80/backward.cuh"
#include "cuda/kernels/sm80/shared_scores.cuh"

namespace jaxflash::cuda::sm80 {

template <class Config, Side kOwner>
struct LargeBackward {
  static constexpr char kHeader[] = "cuda/kernels/sm80/large_backward.cuh";
  using Parameters = BackwardParameters;
  using Element = typename Config::Element;
  static constexpr Side kSide = kOwner;
  static constexpr bool kOwnsKeys = kSide == Side::kKeys;
  static constexpr int kThreads = Config::kThreads;
  static constexpr int kWarps = Config::kWarps;
  static constexpr int kRows = Config::kQueries;
  static_assert(kRows == Config::kKeys);

  using Pairs = Patches<kRows, kRows, kWarps, 16>;
  using HeadGradient = Patches<kRows, Config::kHeadSize, kWarps>;  // the keys' or the queries'
  using ValueGradient = Patches<kRows, Config::kValueSize, kWarps>;
  using PairTile = SharedTile<kRows, round_up(kRows, 32)>;
  static_assert(Pairs::kBands == 1 && HeadGradient::kBands == 1);

  struct Shared {
    SharedTile<kRows, Config::kHeadSize> queries;
    SharedTile<kRows, Config::kHeadSize> keys;
    SharedTile<kRows, Config::kValueSize> cotangents;
    SharedTile<kRows, Config::kValueSize> values;
    SharedScores<kRows, kRows> scores;
    SharedScores<kRows, kRows> weight_gradients;
    PairTile weights;
    PairTile score_gradients;
    float scale_gradients[kWarps][kWarpRows];  // over each warp's columns
  };

  // Each starts the copies of one side's tokens from `first` on: its queries or keys, or else its
  // cotangents or values.
  template <Side kTokens>
  JAXFLASH_DEVICE static void start_heads(const BackwardCall& call, Shared& shared,
                                          const TileCoord& coord, int first) {
    const Attention& attention = call.attention;
    start_loading<kTokens>(attention, kTokens == Side::kKeys ? shared.keys : shared.queries,
                           kTokens == Side::kKeys ? attention.key : attention.query, coord, first);
  }

  template <Side kTokens>
  JAXFLASH_DEVICE static void start_values(const BackwardCall& call, Shared& shared,
                                           const TileCoord& coord, int first) {
    const Attention& attention = call.attention;
    start_loading<kTokens>(attention, kTokens == Side::kKeys ? shared.values : shared.cotangents,
                           kTokens == Side::kKeys ? attention.value : call.output_cotangent, coord,
                           first);
  }

  template <Side kTokens, class Tile>
  JAXFLASH_DEVICE static void start_loading(const Attention& attention, Tile& tile,
                                            const TokenArray& array, const TileCoord& coord,
                                            int first) {
    const int head = kTokens == Side::kKeys ? attention.shape.key_head_of(coord.head) : coord.head;
    tile.template start_loading<kThreads>(array, attention.mask.tokens<kTokens>().length(coord.b),
                                          coord.b, head, first);
  }

  JAXFLASH_DEVICE static void find_dot_products(const Shape& shape, Shared& shared, int warp) {
    constexpr int kHalf = kWarps / 2;
    if (warp < kHalf) {
      shared.scores.template multiply<Element, kHalf>(shared.queries, shared.keys, shape.head_size,
                                                      warp);
    } else {
      shared.weight_gradients.template multiply<Element, kHalf>(shared.cotangents, shared.values,
                                                                shape.value_size, warp - kHalf);
    }
  }

  // Where a warp's pairs start. Their rows are queries.
  JAXFLASH_DEVICE static TileCoord pairs_of(const TileCoord& tile, int warp) {
    return {tile.b, tile.head, (kOwnsKeys ? tile.column : tile.row) + Pairs::row(warp),
            (kOwnsKeys ? tile.row : tile.column) + Pairs::column(warp)};
  }

  JAXFLASH_DEVICE static void find_score_gradients(const Parameters& parameters, Shared& shared,
                                                   const Step& step, QueryStatistics<2>& statistics,
                                                   int warp) {
    const int row = Pairs::row(warp);
    const int column = Pairs::column(warp);
    Fragment<Pairs::kColumns> scores;
    Fragment<Pairs::kColumns> cotangents;
    shared.scores.load(scores, row, column);
    shared.weight_gradients.load(cotangents, row, column);
    statistics.settle();
    differentiate_band<Config, kOwnsKeys>(parameters, pairs_of(step.coord, warp),
                                          kOwnsKeys ? parameters.flags_by_query(step) : step.flags,
                                          statistics, scores, cotangents);
    if constexpr (kOwnsKeys) shared.weights.template store<Element>(scores, row, column);
    shared.score_gradients.template store<Element>(cotangents, row, column);
  }

  // `sums += pairs @ tokens`, for this warp's patch. A block that owns keys transposes the pairs.
  template <class Gradient, class Tokens>
  JAXFLASH_DEVICE static void add(typename Gradient::Sums& sums, const PairTile& pairs,
                                  const Tokens& tokens, int width, int warp) {
    if (!Gradient::has_one(warp) || Gradient::column(warp) >= width) return;
    constexpr Along kAlong = kOwnsKeys ? Along::kRows : Along::kWidth;
    add_product<Element, kRows>(sums, left<kAlong>(pairs, Gradient::row(warp)),
                                right<Along::kRows>(tokens, Gradient::column(warp)));
  }

  JAXFLASH_DEVICE static void write_scale_gradient(const BackwardCall& call, Shared& shared,
                                                   const typename HeadGradient::Sums& gradient,
                                                   const TileCoord& item, int warp) {
    const Shape& shape = call.attention.shape;
    if (HeadGradient::has_one(warp)) {
      const TileCoord band{item.b, item.head, item.row + HeadGradient::row(warp)};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float sum = find_scale_gradient<Element>(call.attention, band, half, gradient[0],
                                                       HeadGradient::column(warp));
        if (lane_column() == 0) shared.scale_gradients[warp][row_in_warp(half)] = sum;
      }
    }
    __syncthreads();
    const int row = threadIdx.x;
    if (row >= smaller(kRows, shape.queries - item.row)) return;
    float sum = 0;
    for (int other = row / kWarpRows; other < HeadGradient::kCount; other += kRows / kWarpRows) {
      sum += shared.scale_gradients[other][row % kWarpRows];
    }
    static_cast<float*>(call.scale_gradient)[shape.row_offset(item.b, item.head, item.row + row)] =
        sum;
  }

  JAXFLASH_DEVICE static void run(const Parameters& parameters, Shared& shared) {
    constexpr Side kOther = opposite(kSide);
    const BackwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    const Shape& shape = attention.shape;
    TileIterator<kSide, kRows, kRows, true> tiles(attention.mask, parameters.plan,
                                                  parameters.schedule);
    TileCoord item = tiles.item();
    const int warp = warp_index();
    start_heads<kSide>(call, shared, item, item.row);
    start_values<kSide>(call, shared, item, item.row);
    Step step = tiles.next();
    if (!(step.flags & Step::kStop)) {
      start_heads<kOther>(call, shared, step.coord, step.coord.column);
      start_values<kOther>(call, shared, step.coord, step.coord.column);
    }

    typename HeadGradient::Sums head_gradient;
    typename ValueGradient::Sums value_gradient;
    clear_bands(head_gradient);
    clear_bands(value_gradient);
    while (!(step.flags & Step::kStop)) {
      const Step next = tiles.next();
      const bool has_next = !(next.flags & Step::kStop);
      QueryStatistics<2> statistics = parameters.statistics_at(pairs_of(step.coord, warp));
      finish_loading();
      find_dot_products(shape, shared, warp);
      __syncthreads();
      // Each buffer is filled again as soon as its last product has ended.
      if (!kOwnsKeys && has_next) start_values<kOther>(call, shared, next.coord, next.coord.column);
      if (Pairs::has_one(warp)) find_score_gradients(parameters, shared, step, statistics, warp);
      __syncthreads();
      add<HeadGradient>(head_gradient, shared.score_gradients,
                        kOwnsKeys ? shared.queries : shared.keys, shape.head_size, warp);
      __syncthreads();
      if (has_next) start_heads<kOther>(call, shared, next.coord, next.coord.column);
      if constexpr (kOwnsKeys) {
        add<ValueGradient>(value_gradient, shared.weights, shared.cotangents, shape.value_size,
                           warp);
        __syncthreads();
        if (has_next) start_values<kOther>(call, shared, next.coord, next.coord.column);
      }
      step = next;
    }
    finish_copies();  // the item's own, if there was no step

    const float scale = parameters.scalars.scale_of(attention.score, item.b);
    if constexpr (kOwnsKeys) {
      item.head /= parameters.schedule.query_heads;
      write_patch<Element, HeadGradient>(head_gradient, scale, call.key_gradient, item, warp);
      write_patch<Element, ValueGradient>(value_gradient, parameters.scalars.keep_factor,
                                          call.value_gradient, item, warp);
    } else {
      if (call.query_gradient.data)
        write_patch<Element, HeadGradient>(head_gradient, scale, call.query_gradient, item, warp);
      if (call.scale_gradient) write_scale_gradient(call, shared, head_gradient, item, warp);
    }
  }
};

}  // namespace jaxflash::cuda::sm80
