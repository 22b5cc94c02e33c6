// The forward pass for large heads. A block owns 64 queries of one head.
#pragma once

#include "cuda/kernels/sm90/forward_storage.cuh"
#include "cuda/kernels/sm90/large/loading.cuh"
#include "cuda/kernels/sm90/large/scoring.cuh"
#include "cuda/kernels/sm90/large/summing.cuh"
#include "cuda/kernels/sm90/queries.cuh"

namespace jaxflash::cuda::sm90::large {

template <class ElementType, int kHeadSize, bool kGeneral>
struct Forward {
  using Element = ElementType;
  static constexpr Side kSide = Side::kQueries;
  using Steps = TileScheduler<kSide, kTokens, kTokens, kWarpRows, kGeneral, true, kLoaderLead>;
  using QueryTile = SharedTile<kTokens, kHeadSize>;

  struct Shared {
    static constexpr int kTiles = 2;
    static constexpr bool kHasRemainders = true;
    static constexpr bool kSplitsKeys = false;

    Signals<kTiles> signals;
    Steps steps;
    Tiles<kHeadSize, kTiles> tiles;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  JAXFLASH_DEVICE static void schedule(const ForwardParameters& parameters, Shared& shared) {
    shared.steps.run(parameters.call.attention.mask, parameters.plan, parameters.schedule,
                     [&](const TileCoord& coord) {
                       each_query_box<Steps>(
                           parameters, {coord}, 0, [&](const TileSource& source, int) {
                             if (elected()) QueryTile::prefetch_to_l2(parameters.query, source);
                           });
                     });
  }

  JAXFLASH_DEVICE static void load(const ForwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    unsigned item = 0;
    KeyLoaders(attention, parameters.plan, shared)
        .load_keys(parameters.key, [&](const Step& first) {
          load_group_queries<Steps>(parameters, first, 0,
                                    reinterpret_cast<QueryTile&>(shared.tiles.rows),
                                    shared.signals.row_pipeline, item++);
        });
  }

  JAXFLASH_DEVICE static void score(const ForwardParameters& parameters, Shared& shared, int warp) {
    const ForwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    const Scalars& scalars = parameters.scalars;
    Steps& steps = shared.steps;
    ScoringWarp<Element, kSide, Shared> scorer(
        shared, attention.is_latent(), attention.is_latent() ? Pace::kHalfLate : Pace::kLate, warp);
    for (unsigned item = 0, step = 0; !(steps.wait(step) & Step::kStop); ++item) {
      const TileCoord first = steps.coord_of(step, warp);
      const WarpSpans spans = steps.spans_of(attention.mask, parameters.plan, step, warp);
      const auto terms = LogitTerms::of<kSide>(attention, scalars, first);
      PostedSoftmax<Element> softmax;
      float factor = scalars.scale;
      shared.signals.row_pipeline.consumer_wait(item);
      for (bool is_last = false; !is_last; ++step) {
        Scores scores;
        int flags;
        FragmentBits<kTokens> visible;
        scorer.multiply(scores, step, [&] {
          softmax.catch_up();
          flags = steps.wait(step);
          if (flags & Step::kPartial)
            visible = steps.visible(attention.mask, parameters.plan, spans, step, flags, warp);
        });
        is_last = flags & Step::kLast;
        if (is_last) shared.signals.row_pipeline.consumer_release(item);
        const TileCoord coord = steps.coord_of(step, warp);
        if (kGeneral)
          factor = make_logits<Element, kSide>(attention, scalars, terms, coord, scores);
        if (flags & Step::kPartial) visible.fill_others(scores, -INFINITY);
        softmax.post(scorer, scores, factor, is_last, [&](auto& weights) {
          if (!kGeneral || !(kPossibleOptions & kDropout) || !attention.dropout.seeds) return;
          const FragmentDropout<kSide> dropout(attention, coord);
          weights.keep_only([&](int half, int slot) { return dropout.keeps(half, slot); });
        });
      }
      softmax.catch_up();
      const TileCoord coord = steps.coord_of(step - 1, warp);
      const StoredRows rows = parameters.plan.rows_of(attention.mask, coord.b);
      const float gain = scalars.gain_of(attention, coord);
      float factors[2];
      finish_rows(softmax, call, rows, coord, factor,
                  {gain * softmax.unrounding(0), gain * softmax.unrounding(1)}, factors);
      scorer.post_result(
          targets_in(call.output, call.output_remainder, rows, coord.head, coord.row, factors));
    }
    scorer.stop();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParameters parameters,
                   const Dependency dependency) {
  using Shared = typename Kernel::Shared;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const Attention& attention = parameters.call.attention;
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.signals.initialize();
  }
  Roles::run(
      dependency, [&] { Kernel::schedule(parameters, shared); },
      [&] { Kernel::load(parameters, shared); },
      [&](int index) {
        KeyLoaders(attention, parameters.plan, shared)
            .assist(parameters.key, parameters.value, index, false);
      },
      [&](int warp) JAXFLASH_INLINED {
        if (warp < kGroupWarps) return Kernel::score(parameters, shared, warp);
        SummingWarp<typename Kernel::Element, Side::kQueries, Shared>(shared, attention.is_latent(),
                                                                      warp - kGroupWarps)
            .run();
      });
}

}  // namespace jaxflash::cuda::sm90::large
