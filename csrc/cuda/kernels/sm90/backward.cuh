// The Hopper backward kernel, for either side.
//
// A block owns 128 rows: keys, for the key's and the value's gradients, or queries, for the
// query's. Each step brings a tile of the other side, and the two sides run the same products:
//
//                  rows   row_values   columns   column_values
//   keys' side     k      v            q         do
//   queries' side  q      do           k         v
//
//   p = softmax(rows columns^T)          row gradient += ds columns
//   dp = row_values column_values^T      value gradient += p column_values
//
// Given a query accumulator, the keys' side also adds ds^T k to it. That sums over both warpgroups'
// keys, so ds goes through shared memory. Each group takes half of the product, a step late, by
// when the other's ds is there.
#pragma once

#include "cuda/kernels/sm90/column_statistics.cuh"
#include "cuda/kernels/sm90/config.h"
#include "cuda/kernels/sm90/dq_exchange.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/gradients.cuh"

namespace jaxflash::cuda::sm90 {

struct BackwardParameters {
  TensorMap rows;
  TensorMap row_values;
  TensorMap columns;
  TensorMap column_values;
  Destination row_gradient;
  Destination value_gradient;
  BackwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
  const float* delta;
};

template <class Config>
struct Backward {
  using Element = typename Config::Element;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kGroups = 2;
  static constexpr int kStages = Config::kTiling.stages;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kColumns = Config::kTiling.columns;
  static constexpr int kHeadSize = Config::kHeadDims.head;
  static constexpr int kValueSize = Config::kHeadDims.value;

  static constexpr Pass kPass = Config::kPass;
  static constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  static constexpr Side kSide = kOwnsKeys ? Side::kKeys : Side::kQueries;
  static constexpr bool kRowGradient = kPass != Pass::kValues;
  static constexpr bool kValueGradient = kPass == Pass::kValues || kPass == Pass::kKeysAndValues;
  static constexpr bool kCanFuse = kPass == Pass::kKeysAndValues;

  using RowTile = SharedTile<kRows, kHeadSize>;
  using RowValueTile = SharedTile<kRows, kValueSize>;
  using ColumnTile = SharedTile<kColumns, kHeadSize>;
  using ColumnValueTile = SharedTile<kColumns, kValueSize>;
  using Scores = Fragment<kColumns>;
  using PackedScores = PackedFragment<Element, kColumns>;
  using Exchange = DqExchange<Element, kCanFuse ? kColumns : kGroupRows, kHeadSize>;

  // The next item's keys can arrive while this one's last product still reads the old ones.
  static constexpr int kRowStages = kCanFuse ? 2 : 1;
  static constexpr int kColumnBytes = ColumnTile::kBytes + ColumnValueTile::kBytes;
  static constexpr int kBytesTaken =
      kRowStages * RowTile::kBytes + (kRowGradient ? RowValueTile::kBytes : 0) +
      kStages * kColumnBytes + (kCanFuse ? sizeof(typename Exchange::Tiles) : 0);
  static constexpr int kResultWidth = kRowGradient ? kHeadSize : kValueSize;
  static constexpr int kEpilogueBytes =
      kCanFuse ? Exchange::kEpilogueBytes : WarpTile<kResultWidth>::kBytes;
  using Epilogue = EpilogueBufferIfRoom<kEpilogueBytes, kWarps, kBytesTaken>;
  using Steps = TileScheduler<kSide, kRows, kColumns, kWarpRows, kGeneral, false, kStages + 2>;
  using Table = StatisticsTable<kColumns, Config::kFoldsOffsets, Config::kFoldsDeltas>;

  struct Shared {
    // Not last: memcheck takes a product to read twice as much of a table as it does.
    Optional<kOwnsKeys, Table> statistics[kStages];
    Steps steps;
    Optional<kCanFuse, Exchange> exchange;
    Pipeline<kRowStages> row_pipeline;  // one use an item
    Pipeline<1> row_value_pipeline;     // likewise
    Pipeline<kStages> column_pipeline;  // one use a step; also commits `statistics` and the step
    RowTile rows[kRowStages];
    ColumnTile columns[kStages];
    ColumnValueTile column_values[kStages];
    [[no_unique_address]] Optional<kRowGradient, RowValueTile> row_values;
    [[no_unique_address]] Optional<kCanFuse, typename Exchange::Tiles> score_gradients;
    Epilogue epilogues[kWarps];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  template <Side kWhich>
  JAXFLASH_DEVICE static TileSource source_of(const Attention& attention, const TileCoord& coord) {
    return {SequenceOrigin::of(attention.mask.tokens<kWhich>(), coord.b),
            kWhich == Side::kKeys ? attention.shape.key_head_of(coord.head) : coord.head,
            kWhich == kSide ? coord.row : coord.column};
  }

  JAXFLASH_DEVICE static void schedule(const BackwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    shared.steps.run(
        attention.mask, parameters.plan, parameters.schedule, [&](const TileCoord& coord) {
          const TileSource rows = source_of<kSide>(attention, coord);
          if (elected()) {  // The rows' buffers come free only when they are needed again.
            RowTile::prefetch_to_l2(parameters.rows, rows);
            if constexpr (kRowGradient) RowValueTile::prefetch_to_l2(parameters.row_values, rows);
          }
        });
  }

  JAXFLASH_DEVICE static void load(const BackwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    unsigned item = 0;
    shared.steps.follow([&](unsigned step, const Step& next) {
      const TileCoord& coord = next.coord;
      const unsigned stage = step % kStages;
      Steps::prefetch_arrays(attention, next);
      const TileSource columns = source_of<opposite(kSide)>(attention, coord);
      typename Table::Source statistics;
      if constexpr (kOwnsKeys) {
        statistics.load(parameters.call, parameters.delta, coord, coord.column + lane_index(),
                        kWarpSize);
      }
      shared.column_pipeline.producer_acquire(step);
      // The copies start first: the statistics often come from memory, and take as long.
      if (elected()) {
        uint64_t* const barrier = shared.column_pipeline.barrier(step);
        shared.columns[stage].load(parameters.columns, columns, barrier);
        shared.column_values[stage].load(parameters.column_values, columns, barrier);
      }
      __syncwarp();
      if constexpr (kOwnsKeys) {
        const int large = statistics.settle(Table::kLargestExponent);
        shared.statistics[stage].assign(statistics, large, parameters.scalars.scale);
        if (statistics.has_large) shared.steps.add_flag(step, Step::kLarge);
      }
      shared.column_pipeline.producer_commit(step, kColumnBytes, [](uint64_t*) {});
      if (!(next.flags & Step::kFirst)) return;
      const TileSource rows = source_of<kSide>(attention, coord);
      shared.row_pipeline.producer_acquire(item);
      shared.row_pipeline.producer_commit(item, RowTile::kBytes, [&](uint64_t* barrier) {
        shared.rows[item % kRowStages].load(parameters.rows, rows, barrier);
      });
      if constexpr (kRowGradient) {
        shared.row_value_pipeline.producer_acquire(item);
        shared.row_value_pipeline.producer_commit(
            item, RowValueTile::kBytes, [&](uint64_t* barrier) {
              shared.row_values.load(parameters.row_values, rows, barrier);
            });
      }
      ++item;
    });
  }

  JAXFLASH_DEVICE static void store_dq(const BackwardParameters& parameters, Shared& shared,
                                       int group) {
    if constexpr (kCanFuse) {
      if (!parameters.call.query_accumulator) return;
      shared.exchange.store(parameters.call, shared.steps, shared.epilogues, group);
    }
  }

  JAXFLASH_DEVICE static void write_item(const BackwardParameters& parameters, Epilogue& epilogue,
                                         const TileCoord& coord,
                                         const Fragment<kHeadSize>& row_gradient,
                                         const Fragment<kValueSize>& value_gradient) {
    const BackwardCall& call = parameters.call;
    const int head = kOwnsKeys ? coord.head / parameters.schedule.query_heads : coord.head;
    const StoredRows rows{coord.b, 0, call.attention.mask.tokens<kSide>().count};
    const auto write = [&](const auto& gradient, float factor, const Destination& destination) {
      if constexpr (kCanFuse) {  // The epilogue buffer is the dQ store warp's.
        store_rows<Element>(gradient, {factor, factor}, destination.array, rows, head, coord.row);
      } else {
        epilogue.drain();
        send_rows<Element>(epilogue, gradient, {factor, factor}, destination, rows, head,
                           coord.row);
      }
    };
    const Scalars& scalars = parameters.scalars;
    if constexpr (kValueGradient) {
      write(value_gradient, kGeneral ? scalars.keep_factor : 1.0f, parameters.value_gradient);
    }
    if constexpr (kRowGradient) {
      if (parameters.row_gradient.array.data) {
        write(row_gradient,
              kGeneral ? scalars.scale_of(call.attention.score, coord.b) : scalars.scale,
              parameters.row_gradient);
      }
    }
    if constexpr (kGeneral && !kOwnsKeys) {
      if (call.scale_gradient) write_scale_gradient<Element>(call, coord, row_gradient);
    }
  }

  // Turns a step's products, which are on their way, into p after dropout and ds.
  template <class Statistics, class Hide>
  JAXFLASH_DEVICE static void find_weights(const BackwardParameters& parameters,
                                           const TileCoord& coord, const Statistics& statistics,
                                           Hide hide, Scores& scores, Scores& cotangents,
                                           PackedScores& weights, PackedScores& score_gradients) {
    const Attention& attention = parameters.call.attention;
    const Scalars& scalars = parameters.scalars;
    constexpr unsigned kOptions = Config::kOptions;
    if constexpr (kGeneral) {
      const auto terms = LogitTerms::of<kSide>(attention, scalars, coord);
      finish_products<0>(scores);
      if constexpr (kRowGradient) pin(cotangents);
      differentiate<Element, kSide, kRowGradient, kValueGradient>(parameters.call, parameters.plan,
                                                                  scalars, coord, terms, statistics,
                                                                  hide, scores, cotangents);
    } else if constexpr (kOptions == kSoftcap) {
      finish_products<1>(scores);
      const float factor =
          make_logits<Element, kSide, kOptions>(attention, scalars, {}, coord, scores);
      finish_products<0>(cotangents);
      cotangents.each([&](float& x, int half, int slot) {
        x = (x - statistics.delta(half, slot)) *
            ScoreRule<float>::softcap_slope<FastMath>(scores(half, slot));
      });
      hide(scores, -INFINITY);
      restore_probabilities(scores, factor, statistics);
      cotangents.each([&](float& x, int half, int slot) { x *= scores(half, slot); });
    } else {
      const auto terms = LogitTerms::of<kSide, kOptions>(attention, scalars, coord);
      finish_products<kRowGradient>(scores);
      const float factor =
          make_logits<Element, kSide, kOptions>(attention, scalars, terms, coord, scores);
      hide(scores, -INFINITY);
      restore_probabilities(scores, factor, statistics);
      if constexpr (kRowGradient) {
        finish_products<0>(cotangents);
        cotangents.each([&](float& x, int half, int slot) {
          x = scores(half, slot) * (x - statistics.delta(half, slot));
        });
      }
    }
    if constexpr (kValueGradient) weights.assign(scores);
    if constexpr (kRowGradient) score_gradients.assign(cotangents);
  }

  JAXFLASH_DEVICE static void consume(const BackwardParameters& parameters, Shared& shared,
                                      int warp) {
    const Attention& attention = parameters.call.attention;
    const int group = warp / kGroupWarps;
    const bool fused = kCanFuse && parameters.call.query_accumulator;
    const PingPongBarrier<kGroups> ping_pong(group, Config::kPingPong);

    Fragment<kHeadSize> row_gradient;
    Fragment<kValueSize> value_gradient;
    clear(row_gradient);
    clear(value_gradient);
    QueryStatistics<2> row_statistics{};

    unsigned item = 0;
    bool first = true;
    WarpSpans spans{};
    for (unsigned step = 0;; ++step) {
      if (first) {
        if (shared.steps.wait(step) & Step::kStop) break;
        spans = shared.steps.spans_of(attention.mask, parameters.plan, step, warp);
        if constexpr (!kOwnsKeys) {
          const TileCoord coord = shared.steps.coord_of(step, warp);
          row_statistics.load(parameters.call, parameters.delta, coord, coord.row + row_in_warp(0),
                              8);
        }
        shared.row_pipeline.consumer_wait(item);
        if constexpr (kRowGradient) shared.row_value_pipeline.consumer_wait(item);
        shared.column_pipeline.consumer_wait(step);
        __syncwarp();
      }
      const unsigned stage = step % kStages;
      const RowTile& rows = shared.rows[item % kRowStages];
      const auto& table = shared.statistics[stage];

      Scores scores;
      Scores cotangents;
      const auto start_products = [&](auto begin_scores, auto begin_cotangents) {
        const int own_flags = shared.steps.flags_of(step);
        ping_pong.wait();
        start_dot_products<Element>(scores, rows, group * kGroupRows, shared.columns[stage],
                                    begin_scores);
        if constexpr (kRowGradient) {
          start_dot_products<Element>(cotangents, shared.row_values, group * kGroupRows,
                                      shared.column_values[stage], begin_cotangents);
        }
        ping_pong.arrive();
        return in_uniform_register(own_flags);
      };
      int flags;
      if constexpr (kOwnsKeys) {
        flags = start_products(table.template beginning<0>(), table.template beginning<1>());
      } else {
        flags = start_products(nullptr, nullptr);
        if (first) row_statistics.settle();
      }
      const bool last = flags & Step::kLast;
      const TileCoord coord = shared.steps.coord_of(step, warp);
      const auto statistics = [&] {
        if constexpr (kOwnsKeys) {
          return typename Table::View{table, flags, parameters.call, coord};
        } else {
          return RowStatistics{row_statistics, parameters.call, coord};
        }
      }();
      FragmentBits<kColumns> visible;
      if (flags & Step::kPartial) {
        visible = shared.steps.visible(attention.mask, parameters.plan, spans, step, flags, warp);
      }
      const auto hide = [&](Scores& fragment, float filler) {
        if (flags & Step::kPartial) visible.fill_others(fragment, filler);
      };
      PackedScores weights;
      PackedScores score_gradients;
      find_weights(parameters, coord, statistics, hide, scores, cotangents, weights,
                   score_gradients);
      if (!kGeneral &&
          __builtin_expect(flags & Step::kPartial && parameters.plan.zeroes_hidden_pairs, false)) {
        // Worked out again, since the usual path has no registers to keep it.
        const auto bits = visible_in<kSide, kColumns, false, false>(
            attention.mask, parameters.plan, spans, afresh(shared.steps.coord_of(step, warp)),
            flags);
        const auto is_visible = [&](int half, int slot) { return bits.has(half, slot); };
        if constexpr (kValueGradient) weights.keep_only(is_visible);
        if constexpr (kRowGradient) score_gradients.keep_only(is_visible);
      }
      if (last) {
        if constexpr (kRowGradient) shared.row_value_pipeline.consumer_release(item);
        if (!fused) shared.row_pipeline.consumer_release(item);
      }

      const auto start_gradients = [&] {
        ping_pong.wait();
        if constexpr (kValueGradient) {
          start_weighted_sum(value_gradient, !first, weights, shared.column_values[stage]);
        }
        if constexpr (kRowGradient) {
          start_weighted_sum(row_gradient, !first, score_gradients, shared.columns[stage]);
        }
        ping_pong.arrive();
      };
      const unsigned use = step + item;
      if constexpr (kCanFuse) {
        Exchange& exchange = shared.exchange;
        const auto share = [&] {
          shared.score_gradients[step % 2].store(score_gradients, warp * kWarpRows);
          exchange.acquire(group, use);
        };
        pin(weights);
        pin(score_gradients);
        if (fused && !first) {
          typename Exchange::Patch patch;
          exchange.start_patch(patch, shared.score_gradients, rows, group, step - 1);
          share();
          start_gradients();
          finish_products<2>(patch);
          exchange.put(patch, shared.epilogues[warp]);
        } else {
          start_gradients();
          if (fused) share();
        }
        if (fused) exchange.hand_over(group, use);
      } else {
        start_gradients();
      }
      if (!last) shared.column_pipeline.consumer_wait(step + 1);
      if constexpr (kValueGradient) finish_products<0>(value_gradient, weights);
      if constexpr (kRowGradient) finish_products<0>(row_gradient, score_gradients);
      shared.column_pipeline.consumer_release(step);

      first = last;
      if (!last) continue;
      // The gradients leave while the other group catches up.
      write_item(parameters, shared.epilogues[warp], shared.steps.coord_of(step, warp),
                 row_gradient, value_gradient);
      if constexpr (kCanFuse) {
        if (fused) {
          typename Exchange::Patch patch;
          shared.exchange.start_patch(patch, shared.score_gradients, rows, group, step);
          shared.exchange.acquire(group, use + 1);
          finish_products<0>(patch);
          shared.row_pipeline.consumer_release(item);
          shared.exchange.put(patch, shared.epilogues[warp]);
          shared.exchange.hand_over(group, use + 1);
        }
      }
      ++item;
      __syncwarp();
    }
    Epilogue::drain();
  }
};

template <class Config>
__global__ void __launch_bounds__(WarpRoles<Backward<Config>::kGroups>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParameters parameters,
                    const Dependency dependency) {
  using Kernel = Backward<Config>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.row_pipeline.initialize(Kernel::kWarps);
    shared.row_value_pipeline.initialize(Kernel::kWarps);
    shared.column_pipeline.initialize(Kernel::kWarps);
    if constexpr (Kernel::kCanFuse) shared.exchange.initialize();
  }
  WarpRoles<Kernel::kGroups, Config::kGeneral>::run(
      dependency, [&] { Kernel::schedule(parameters, shared); },
      [&] { Kernel::load(parameters, shared); },
      [&](int group) { Kernel::store_dq(parameters, shared, group); },
      [&](int warp) JAXFLASH_INLINED { Kernel::consume(parameters, shared, warp); });
}

}  // namespace jaxflash::cuda::sm90
