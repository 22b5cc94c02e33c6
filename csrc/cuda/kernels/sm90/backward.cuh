// The Hopper backward kernel, and its producer warps.
#pragma once

#include "cuda/kernels/sm90/backward_consumer.cuh"

namespace jaxflash::cuda::sm90 {

template <class Config>
struct BackwardProducers {
  using Kernel = Backward<Config>;
  using Shared = typename Kernel::Shared;
  using Steps = typename Kernel::Steps;
  using Table = typename Kernel::Table;
  static constexpr Side kSide = Kernel::kSide;
  static constexpr bool kRowGradient = Kernel::kRowGradient;

  JAXFLASH_DEVICE static void schedule(const BackwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    shared.steps.run(
        attention.mask, parameters.plan, parameters.schedule, [&](const TileCoord& coord) {
          const TileSource rows = backward_source<kSide, kSide>(attention, coord);
          if (elected()) {  // The rows' buffers come free only when they are needed again.
            Kernel::RowTile::prefetch_to_l2(parameters.rows, rows);
            if constexpr (kRowGradient)
              Kernel::RowValueTile::prefetch_to_l2(parameters.row_values, rows);
          }
        });
  }

  JAXFLASH_DEVICE static void load(const BackwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    const bool stages_bias = parameters.bias.serves<Config>();
    const int bytes = Kernel::kColumnBytes +
                      (stages_bias ? Kernel::kGroups * Kernel::Bias::bytes_of(parameters.bias) : 0);
    unsigned item = 0;
    shared.steps.follow([&](unsigned step, const Step& next) {
      const TileCoord& coord = next.coord;
      const unsigned stage = step % Kernel::kStages;
      Steps::prefetch_arrays(attention, next, stages_bias);
      const TileSource columns = backward_source<kSide, opposite(kSide)>(attention, coord);
      typename Table::Source statistics;
      if constexpr (Kernel::kOwnsKeys) {
        statistics.load(parameters.call, parameters.delta, coord, coord.column + lane_index(),
                        kWarpSize);
      }
      shared.column_pipeline.producer_acquire(step);
      // The copies start first: the statistics often come from memory, and take as long.
      if (elected()) {
        uint64_t* const barrier = shared.column_pipeline.barrier(step);
        shared.columns[stage].load(parameters.columns, columns, barrier);
        shared.column_values[stage].load(parameters.column_values, columns, barrier);
        if constexpr (Config::kStagesBias) {
#pragma unroll
          for (int group = 0; stages_bias && group < Kernel::kGroups; ++group) {
            shared.bias.load(parameters.bias, attention.score.bias,
                             Steps::of_warp(coord, group * kGroupWarps), group, step, barrier);
          }
        }
      }
      __syncwarp();
      if constexpr (Kernel::kOwnsKeys) {
        const int large = statistics.settle(Table::kLargestExponent);
        shared.statistics[stage].assign(statistics, large, parameters.scalars.scale);
        if (statistics.has_large) shared.steps.add_flag(step, Step::kLarge);
      }
      shared.column_pipeline.producer_commit(step, bytes, [](uint64_t*) {});
      // The first tile of keys leads the others through the queries, so it reads them from memory.
      const int ahead = coord.column - 2 * Kernel::kColumns;
      if (Kernel::kOwnsKeys && parameters.schedule.descends && coord.row == 0 && ahead >= 0 &&
          elected()) {
        const TileSource later{columns.origin, columns.head, ahead};
        Kernel::ColumnTile::prefetch_to_l2(parameters.columns, later);
        Kernel::ColumnValueTile::prefetch_to_l2(parameters.column_values, later);
      }
      if (!(next.flags & Step::kFirst)) return;
      const TileSource rows = backward_source<kSide, kSide>(attention, coord);
      shared.row_pipeline.producer_acquire(item);
      shared.row_pipeline.producer_commit(item, Kernel::RowTile::kBytes, [&](uint64_t* barrier) {
        shared.rows[item % Kernel::kRowStages].load(parameters.rows, rows, barrier);
      });
      if constexpr (kRowGradient) {
        shared.row_value_pipeline.producer_acquire(item);
        shared.row_value_pipeline.producer_commit(
            item, Kernel::RowValueTile::kBytes, [&](uint64_t* barrier) {
              shared.row_values.load(parameters.row_values, rows, barrier);
            });
      }
      ++item;
    });
  }

  JAXFLASH_DEVICE static void store_dq(const BackwardParameters& parameters, Shared& shared,
                                       int group) {
    if constexpr (Kernel::kCanFuse) {
      if (!parameters.call.query_accumulator) return;
      const auto store = [&](auto turns) {
        shared.exchange.store(parameters.call, turns, shared.steps, shared.epilogues, group);
      };
      if (!parameters.dq_order.progress) return store(NoTurns{});
      store(DqTurns(parameters.dq_order, parameters.schedule,
                    parameters.call.attention.shape.queries, group));
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(WarpRoles<Backward<Config>::kGroups>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParameters parameters,
                    const Dependency dependency) {
  using Kernel = Backward<Config>;
  using Producers = BackwardProducers<Config>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if constexpr (Config::kPatchFollows) {
    const int warp = warp_index();
    if (warp < 2 * Kernel::kStages)
      shared.statistics[warp / 2].pickers[warp % 2].initialize(warp % 2);
  }
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.row_pipeline.initialize(Kernel::kWarps);
    shared.row_value_pipeline.initialize(Kernel::kWarps);
    shared.column_pipeline.initialize(Kernel::kWarps);
    if constexpr (Kernel::kCanFuse) shared.exchange.initialize();
  }
  WarpRoles<Kernel::kGroups,
            Config::kReadsArrays || Config::kPatchFollows || Config::kOptions == kScoreMod>::
      run(
          dependency, [&] { Producers::schedule(parameters, shared); },
          [&] { Producers::load(parameters, shared); },
          [&](int group) { Producers::store_dq(parameters, shared, group); },
          [&](int warp)
              JAXFLASH_INLINED { BackwardConsumer<Config>(parameters, shared, warp).run(); });
}

}  // namespace jaxflash::cuda::sm90
