// The backward pass for large heads: a launch for each gradient.
//
// For ds, a block also keeps its rows' values or cotangents. That leaves room for one tile of
// columns, and for a few panels of the other side's cotangents or values, which stream past.
#pragma once

#include "cuda/kernels/sm90/backward_storage.cuh"
#include "cuda/kernels/sm90/large/scoring.cuh"
#include "cuda/kernels/sm90/large/summing.cuh"
#include "cuda/kernels/tile/gradients.cuh"
#include "cuda/kernels/tile/tile_iterator.cuh"

namespace jaxflash::cuda::sm90::large {

template <class ElementType, Pass kPass, bool kGeneral>
struct Backward {
  using Element = ElementType;
  static constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  static constexpr bool kFindsDs = kPass != Pass::kValues;
  static constexpr Side kSide = kOwnsKeys ? Side::kKeys : Side::kQueries;
  static constexpr int kStreamed = 3;
  using Steps = TileScheduler<kSide, kTokens, kTokens, kWarpRows, kGeneral, false, kLoaderLead>;
  using RowTile = SharedTile<kTokens, kLargestValue>;

  struct Shared {
    static constexpr int kTiles = kFindsDs ? 1 : 2;
    static constexpr bool kHasRemainders = false;
    static constexpr bool kSplitsKeys = false;

    Signals<kTiles> signals;
    Steps steps;
    Pipeline<kStreamed> stream_pipeline;  // one use a panel
    Optional<kFindsDs, ChunkedTile<kLargestValue>> row_values;
    Optional<kFindsDs, Panel> streamed[kStreamed];
    Tiles<kLargestValue, kTiles> tiles;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  template <Side kWhich>
  JAXFLASH_DEVICE static TileSource source_of(const BackwardParameters& parameters,
                                              const TileCoord& coord) {
    return backward_source<kSide, kWhich>(parameters.call.attention, coord);
  }

  JAXFLASH_DEVICE static void schedule(const BackwardParameters& parameters, Shared& shared) {
    shared.steps.run(parameters.call.attention.mask, parameters.plan, parameters.schedule,
                     [&](const TileCoord& coord) {
                       const TileSource rows = source_of<kSide>(parameters, coord);
                       if (!elected()) return;
                       RowTile::prefetch_to_l2(parameters.rows, rows);
                       if (kFindsDs) RowTile::prefetch_to_l2(parameters.row_values, rows);
                     });
  }

  template <class Part, class AnyPipeline>
  JAXFLASH_DEVICE static void load_part(AnyPipeline& pipeline, unsigned use, Part& part,
                                        const TensorMap& map, const TileSource& source,
                                        int column) {
    pipeline.producer_acquire(use);
    pipeline.producer_commit(
        use, Part::kBytes, [&](uint64_t* barrier) { part.load(map, source, barrier, 0, column); });
  }

  JAXFLASH_DEVICE static void load_tile(Shared& shared, int tile, unsigned step,
                                        const TensorMap& map, const TileSource& source) {
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index) {
      load_part(shared.signals.pipelines[tile][index], step, shared.tiles.tiles[tile].chunk(index),
                map, source, index * kChunkWidth);
    }
  }

  JAXFLASH_DEVICE static void load(const BackwardParameters& parameters, Shared& shared) {
    unsigned item = 0;
    shared.steps.follow([&](unsigned step, const Step& next) {
      if (next.flags & Step::kFirst) {
        const TileSource rows = source_of<kSide>(parameters, next.coord);
        auto& pipeline = shared.signals.row_pipeline;
        pipeline.producer_acquire(item);
        pipeline.producer_commit(item++, (1 + kFindsDs) * RowTile::kBytes, [&](uint64_t* barrier) {
          reinterpret_cast<RowTile&>(shared.tiles.rows).load(parameters.rows, rows, barrier);
          if constexpr (kFindsDs)
            reinterpret_cast<RowTile&>(shared.row_values)
                .load(parameters.row_values, rows, barrier);
        });
      }
      Steps::prefetch_arrays(parameters.call.attention, next);
      load_tile(shared, 0, step, parameters.columns,
                source_of<opposite(kSide)>(parameters, next.coord));
    });
  }

  JAXFLASH_DEVICE static void load_column_values(const BackwardParameters& parameters,
                                                 Shared& shared) {
    for (unsigned step = 0; !(shared.steps.wait(step) & Step::kStop); ++step) {
      const TileSource source = source_of<opposite(kSide)>(parameters, shared.steps.coord_of(step));
      if constexpr (kFindsDs) {
        if (elected()) {  // Neither has room to wait for memory.
          RowTile::prefetch_to_l2(parameters.column_values, source);
          RowTile::prefetch_to_l2(parameters.columns, source);
        }
        __syncwarp();
#pragma unroll 1
        for (int panel = 0; panel < RowTile::kPanels; ++panel) {
          const unsigned use = step * RowTile::kPanels + panel;
          load_part(shared.stream_pipeline, use, shared.streamed[use % kStreamed],
                    parameters.column_values, source, panel * Panel::kPanelWidth);
        }
      } else {
        load_tile(shared, 1, step, parameters.column_values, source);
      }
    }
  }

  JAXFLASH_DEVICE static void find_cotangents(Shared& shared, unsigned step, Scores& cotangents) {
    const unsigned first = step * RowTile::kPanels;
#pragma unroll
    for (int panel = 0; panel < RowTile::kPanels; ++panel) {
      const Panel& own = shared.row_values.panels[panel];
      const Panel& other = shared.streamed[(first + panel) % kStreamed];
      shared.stream_pipeline.consumer_wait(first + panel);
      continue_dot_products<Element>(cotangents, panel > 0, kOwnsKeys ? other : own,
                                     kOwnsKeys ? own : other);
      finish_products<0>();  // The panel's next load is what the products wait for.
      shared.stream_pipeline.consumer_release(first + panel);
    }
    pin(cotangents);
  }

  JAXFLASH_DEVICE static void score(const BackwardParameters& parameters, Shared& shared,
                                    int warp) {
    const BackwardCall& call = parameters.call;
    const Attention& attention = call.attention;
    const Plan& plan = parameters.plan;
    using Scorer = ScoringWarp<Element, kSide, Shared>;
    Scorer scorer(shared, kFindsDs, kFindsDs ? Pace::kAtOnce : Pace::kLate, warp);
    for (unsigned item = 0, step = 0;; ++step) {
      int flags = shared.steps.wait(step);
      if (flags & Step::kStop) return scorer.stop();
      const TileCoord tile = shared.steps.coord_of(step);
      const TileCoord coord{tile.b, tile.head,
                            (kOwnsKeys ? tile.column : tile.row) + warp * kWarpRows,
                            kOwnsKeys ? tile.row : tile.column};
      QueryStatistics<2> statistics;
      statistics.load(call, parameters.delta, coord, coord.row + row_in_warp(0), 8);
      if (flags & Step::kFirst) shared.signals.row_pipeline.consumer_wait(item);

      Scores scores;
      Scores cotangents;
      LogitTerms terms;
      if constexpr (kFindsDs) find_cotangents(shared, step, cotangents);
      scorer.multiply(scores, step, [&] {
        if (kGeneral) terms = LogitTerms::of<Side::kQueries>(attention, parameters.scalars, coord);
        statistics.settle();
      });
      if (flags & Step::kLast) shared.signals.row_pipeline.consumer_release(item++);
      // The flags may speak for the keys' spans, and a query's may have holes where those have
      // none.
      if (plan.query_spans) flags |= Step::kCompareSegments;
      const auto hide_in = [&](Scores& fragment, float filler) {
        hide<kGeneral>(attention.mask, plan, coord, flags, fragment, filler);
      };
      const RowStatistics rows{statistics, call, coord};
      if constexpr (kGeneral) {
        differentiate<Element, Side::kQueries, kFindsDs, !kFindsDs>(
            call, plan, parameters.scalars, coord, terms, rows, hide_in, scores, cotangents);
      } else {
        differentiate_plain<kFindsDs, !kFindsDs>(plan, parameters.scalars, rows, hide_in, scores,
                                                 cotangents);
      }
      typename Scorer::Weights weights;
      weights.assign(kFindsDs ? cotangents : scores);
      scorer.post(weights, 1, 1, flags & Step::kLast);
      if (flags & Step::kLast)
        scorer.post_result(targets_of(parameters, Steps::of_warp(tile, warp)));
    }
  }

  JAXFLASH_DEVICE static RowTargets targets_of(const BackwardParameters& parameters,
                                               const TileCoord& item) {
    const Attention& attention = parameters.call.attention;
    const Scalars& scalars = parameters.scalars;
    const float factor = kFindsDs ? scalars.scale_of(attention.score, item.b) : scalars.keep_factor;
    return targets_in(kFindsDs ? parameters.row_gradient.array : parameters.value_gradient.array,
                      {}, {item.b, 0, attention.mask.tokens<kSide>().count},
                      item.head / parameters.schedule.query_heads, item.row, {factor, factor});
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParameters parameters,
                    const Dependency dependency) {
  using Shared = typename Kernel::Shared;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.signals.initialize();
    shared.stream_pipeline.initialize(kGroupWarps);
  }
  Roles::run(
      dependency, [&] { Kernel::schedule(parameters, shared); },
      [&] { Kernel::load(parameters, shared); },
      [&](int index) {
        if (index == 0) Kernel::load_column_values(parameters, shared);
      },
      [&](int warp) JAXFLASH_INLINED {
        if (warp < kGroupWarps) return Kernel::score(parameters, shared, warp);
        SummingWarp<typename Kernel::Element, Kernel::kSide, Shared>(shared, Kernel::kFindsDs,
                                                                     warp - kGroupWarps)
            .run();
      });
}

}  // namespace jaxflash::cuda::sm90::large
