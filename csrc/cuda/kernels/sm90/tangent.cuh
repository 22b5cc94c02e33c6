// The Hopper tangent kernel.
//
// A block owns 128 queries, and each step brings keys and values, with a tangent beside each tile.
// A warpgroup takes its exponentials under the products for ds, and centers ds under the other
// group's products.
#pragma once

#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/tangents.cuh"

namespace jaxflash::cuda::sm90 {

template <class Type>
struct WithTangent {
  Type primal;
  Type tangent;
};

struct TangentParameters {
  WithTangent<TensorMap> queries;
  WithTangent<TensorMap> keys;
  WithTangent<TensorMap> values;
  TangentCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
};

// `kWidth` is the head size and the value size.
template <class Element, int kWidth, bool kGeneral>
struct Tangent {
  static constexpr int kGroups = 2;
  static constexpr int kStages = 2;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kColumns = kWidth == 64 && !kGeneral ? 96 : 64;
  using Roles = WarpRoles<kGroups, true>;

  using QueryTile = SharedTile<kRows, kWidth>;
  using KeyTile = SharedTile<kColumns, kWidth>;
  using Rows = TangentRows<Element, kGeneral, kColumns, kWidth>;
  using Steps =
      TileScheduler<Side::kQueries, kRows, kColumns, kWarpRows, kGeneral, false, kStages + 2>;

  struct Shared {
    Steps steps;
    Pipeline<1> query_pipeline;        // one use an item
    Pipeline<kStages> key_pipeline;    // one use a step; also commits the step
    Pipeline<kStages> value_pipeline;  // likewise
    WithTangent<QueryTile> queries;
    WithTangent<KeyTile> keys[kStages];
    WithTangent<KeyTile> values[kStages];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  JAXFLASH_DEVICE static TileSource queries_of(const Attention& attention, const TileCoord& coord) {
    return {SequenceOrigin::of(attention.mask.queries, coord.b), coord.head, coord.row};
  }

  JAXFLASH_DEVICE static void schedule(const TangentParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.backward.attention;
    shared.steps.run(attention.mask, parameters.plan, parameters.schedule,
                     [&](const TileCoord& coord) {
                       const TileSource queries = queries_of(attention, coord);
                       if (!elected()) return;
                       QueryTile::prefetch_to_l2(parameters.queries.primal, queries);
                       QueryTile::prefetch_to_l2(parameters.queries.tangent, queries);
                     });
  }

  template <class Tile, int kDepth>
  JAXFLASH_DEVICE static void load_both(Pipeline<kDepth>& pipeline, unsigned use,
                                        WithTangent<Tile>& tiles,
                                        const WithTangent<TensorMap>& maps,
                                        const TileSource& source) {
    pipeline.producer_acquire(use);
    pipeline.producer_commit(use, 2 * Tile::kBytes, [&](uint64_t* barrier) {
      tiles.primal.load(maps.primal, source, barrier);
      tiles.tangent.load(maps.tangent, source, barrier);
    });
  }

  JAXFLASH_DEVICE static void load(const TangentParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.backward.attention;
    unsigned item = 0;
    shared.steps.follow([&](unsigned step, const Step& next) {
      const TileCoord& coord = next.coord;
      Steps::prefetch_arrays(attention, next);
      const TileSource keys{SequenceOrigin::of(attention.mask.keys, coord.b),
                            attention.shape.key_head_of(coord.head), coord.column};
      load_both(shared.key_pipeline, step, shared.keys[step % kStages], parameters.keys, keys);
      if (next.flags & Step::kFirst) {
        load_both(shared.query_pipeline, item++, shared.queries, parameters.queries,
                  queries_of(attention, coord));
      }
      load_both(shared.value_pipeline, step, shared.values[step % kStages], parameters.values,
                keys);
    });
  }

  JAXFLASH_DEVICE static void consume(const TangentParameters& parameters, Shared& shared,
                                      int warp) {
    const BackwardCall& call = parameters.call.backward;
    const Attention& attention = call.attention;
    const int first_row = warp / kGroupWarps * kGroupRows;

    unsigned step = 0;
    for (unsigned item = 0; !(shared.steps.wait(step) & Step::kStop); ++item) {
      const WarpSpans spans = shared.steps.spans_of(attention.mask, parameters.plan, step, warp);
      Rows rows;
      rows.start(call, shared.steps.coord_of(step, warp));
      typename Rows::Sums tangent_sums, value_sums;
      clear(tangent_sums);
      clear(value_sums);
      shared.query_pipeline.consumer_wait(item);

      for (bool last = false; !last; ++step) {
        shared.key_pipeline.consumer_wait(step);
        __syncwarp();
        const WithTangent<KeyTile>& keys = shared.keys[step % kStages];
        const int own_flags = shared.steps.flags_of(step);
        typename Rows::Scores scores, tangents;
        start_dot_products<Element>(scores, shared.queries.primal, first_row, keys.primal);
        start_dot_products<Element>(
            tangents, shared.queries.primal, first_row, keys.tangent, [&](auto& sums) {
              start_dot_products<Element>(sums, shared.queries.tangent, first_row, keys.primal);
            });
        const int flags = in_uniform_register(own_flags);
        const bool is_partial = flags & Step::kPartial;
        last = flags & Step::kLast;
        const TileCoord coord = shared.steps.coord_of(step, warp);
        FragmentBits<kColumns> visible;
        if (is_partial) {
          visible = shared.steps.visible(attention.mask, parameters.plan, spans, step, flags, warp);
        }
        const auto hide = [&](auto& fragment) {
          if (is_partial) visible.fill_others(fragment, -INFINITY);
        };
        const auto await_tangents = [&] {
          finish_products<0>(tangents);
          shared.key_pipeline.consumer_release(step);
          if (last) shared.query_pipeline.consumer_release(item);
        };
        finish_products<2>(scores);
        rows.find_probabilities(call, parameters.scalars, coord, is_partial, hide, await_tangents,
                                scores, tangents);
        typename Rows::Weights weights, centered;
        rows.weigh(attention, parameters.scalars, coord, scores, tangents, tangent_sums, value_sums,
                   weights, centered);

        shared.value_pipeline.consumer_wait(step);
        __syncwarp();
        const WithTangent<KeyTile>& values = shared.values[step % kStages];
        pin(centered);
        pin(value_sums);
        start_weighted_sum(tangent_sums, true, weights, values.tangent);
        start_weighted_sum(value_sums, true, weights, values.primal);
        start_weighted_sum(tangent_sums, true, centered, values.primal);
        finish_products<0>(tangent_sums, value_sums, weights, centered);
        shared.value_pipeline.consumer_release(step);
      }
      rows.finish(parameters.call, parameters.scalars, shared.steps.coord_of(step - 1, warp),
                  tangent_sums, value_sums);
      __syncwarp();
    }
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::Roles::kThreads, 1)
    tangent_kernel(const __grid_constant__ TangentParameters parameters,
                   const Dependency dependency) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.query_pipeline.initialize(Kernel::kWarps);
    shared.key_pipeline.initialize(Kernel::kWarps);
    shared.value_pipeline.initialize(Kernel::kWarps);
  }
  Kernel::Roles::run(
      dependency, [&] { Kernel::schedule(parameters, shared); },
      [&] { Kernel::load(parameters, shared); }, [](int) {},
      [&](int warp) JAXFLASH_INLINED { Kernel::consume(parameters, shared, warp); });
}

}  // namespace jaxflash::cuda::sm90
