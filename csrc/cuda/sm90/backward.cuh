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
// keys, so ds goes through shared memory. The groups take the product in turns, each a step late,
// by when the other's half is there.
#pragma once

#include "cuda/sm90/config.h"
#include "cuda/sm90/planner.cuh"
#include "cuda/sm90/query_accumulator.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile/gradients.cuh"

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
  static constexpr int kHeadSize = Config::kWidths.head;
  static constexpr int kValueSize = Config::kWidths.value;

  static constexpr Pass kPass = Config::kPass;
  static constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  static constexpr Side kSide = kOwnsKeys ? Side::kKeys : Side::kQueries;
  static constexpr bool kRowGradient = kPass != Pass::kValues;
  static constexpr bool kValueGradient = kPass == Pass::kValues || kPass == Pass::kKeysAndValues;
  static constexpr bool kCanFuse = kPass == Pass::kKeysAndValues;
  static constexpr int kSlabs = kColumns / kGroupRows;  // of the query's gradient, in one step
  static_assert(!kCanFuse || kColumns % kGroupRows == 0);

  using RowTile = SharedTile<kRows, kHeadSize>;
  using RowValueTile = SharedTile<kRows, kValueSize>;
  using ColumnTile = SharedTile<kColumns, kHeadSize>;
  using ColumnValueTile = SharedTile<kColumns, kValueSize>;
  using Scores = Fragment<kColumns>;
  using PackedScores = PackedFragment<Element, kColumns>;
  using ScoreTile = SharedTile<kRows, kCanFuse ? kColumns : kGroupRows>;

  static constexpr int kRowBytes = RowTile::kBytes + (kRowGradient ? RowValueTile::kBytes : 0);
  static constexpr int kColumnBytes = ColumnTile::kBytes + ColumnValueTile::kBytes;
  static constexpr int kBytesTaken =
      kRowBytes + kStages * kColumnBytes + (kCanFuse ? kGroups * ScoreTile::kBytes : 0);
  static constexpr int kValueBoxBytes = kValueGradient ? WarpTile<kValueSize>::kBytes : 0;
  static constexpr int kBoxBytes =
      larger<int>(kValueBoxBytes + (kRowGradient ? WarpTile<kHeadSize>::kBytes : 0),
                  kCanFuse * kSlabs * sizeof(Fragment<kHeadSize>) * kWarpSize);
  using Box = OutboxIfRoom<kBoxBytes, kWarps, kBytesTaken>;
  using Steps = Planner<kSide, kRows, kColumns, kGeneral, kStages + 2>;

  struct Nothing {};
  template <bool kNeeded, class Type>
  using Optional = std::conditional_t<kNeeded, Type, Nothing>;

  struct Shared {
    RowTile rows;
    ColumnTile columns[kStages];
    ColumnValueTile column_values[kStages];
    [[no_unique_address]] Optional<kRowGradient, RowValueTile> row_values;
    [[no_unique_address]] Optional<kCanFuse, ScoreTile[kGroups]> score_gradients;
    Box outboxes[kWarps];
    Optional<kOwnsKeys, StatisticsTable<kColumns>> statistics[kStages];
    Steps steps;
    Ring<1> row_ring;                   // one use an item
    Ring<kStages> column_ring;          // one use a step; also publishes `statistics`
    Ring<kGroups> score_gradient_ring;  // one use a step; every warp writes, and one group reads
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  template <Side kWhich>
  JAXFLASH_DEVICE static TileSource source_of(const Attention& attention, const Place& place) {
    return {SequenceOrigin::of(attention.mask.tokens<kWhich>(), place.b),
            kWhich == Side::kKeys ? attention.shape.key_head_of(place.head) : place.head,
            kWhich == kSide ? place.row : place.column};
  }

  JAXFLASH_DEVICE static void plan(const BackwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    shared.steps.plan(
        attention.mask, parameters.plan, parameters.schedule, [&](const Place& place) {
          const TileSource rows = source_of<kSide>(attention, place);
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
      const Place& place = next.place;
      const unsigned stage = step % kStages;
      Steps::prefetch_arrays(attention, next);
      const TileSource columns = source_of<opposite(kSide)>(attention, place);
      if constexpr (kOwnsKeys) {
        QueryStatistics<StatisticsTable<kColumns>::kPerLane> statistics;
        statistics.load(parameters.call, parameters.delta, place, place.column + lane_index(),
                        kWarpSize);
        statistics.settle();
        shared.column_ring.acquire(step);
        shared.statistics[stage].assign(statistics);
      } else {
        shared.column_ring.acquire(step);
      }
      shared.column_ring.publish(step, kColumnBytes, [&](uint64_t* barrier) {
        shared.columns[stage].load(parameters.columns, columns, barrier);
        shared.column_values[stage].load(parameters.column_values, columns, barrier);
      });
      if (!(next.flags & Step::kFirst)) return;
      const TileSource rows = source_of<kSide>(attention, place);
      shared.row_ring.acquire(item);
      shared.row_ring.publish(item, kRowBytes, [&](uint64_t* barrier) {
        shared.rows.load(parameters.rows, rows, barrier);
        if constexpr (kRowGradient) shared.row_values.load(parameters.row_values, rows, barrier);
      });
      ++item;
    });
  }

  // Adds a step's ds^T k to the accumulator, calling `done_reading()` as early as it can.
  template <class DoneReading>
  JAXFLASH_DEVICE static void add_query_gradient(const BackwardCall& call, Shared& shared, int warp,
                                                 unsigned step, DoneReading done_reading) {
    if constexpr (kCanFuse) {
      shared.score_gradient_ring.await(step);
      Fragment<kHeadSize> slabs[kSlabs];
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        start_transposed_sum<Element>(slabs[i], shared.score_gradients[step % kGroups], i,
                                      shared.rows);
      }
      const Place place = shared.steps.place_of(step);
      float4* runs[kSlabs];
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) {
        const int query = place.column + i * kGroupRows + warp % kGroupWarps * kWarpRows;
        runs[i] = accumulator_run(call, place.b, place.head, query);
      }
      Box::drain();
#pragma unroll
      for (int i = 0; i < kSlabs; ++i) finish_products<0>(slabs[i]);
      shared.score_gradient_ring.release(step);
      done_reading();
      add_to_runs(shared.outboxes[warp], slabs, runs, call.attention.shape.head_size);
    }
  }

  JAXFLASH_DEVICE static void write_item(const BackwardParameters& parameters, Box& outbox,
                                         const Place& place,
                                         const Fragment<kHeadSize>& row_gradient,
                                         const Fragment<kValueSize>& value_gradient) {
    const BackwardCall& call = parameters.call;
    const int head = kOwnsKeys ? place.head / parameters.schedule.query_heads : place.head;
    outbox.drain();
    if constexpr (kValueGradient) {
      const float factor = kGeneral ? parameters.scalars.keep_factor : 1.0f;
      send_rows<Element>(outbox, value_gradient, {factor, factor}, parameters.value_gradient,
                         place.b, head, place.row);
    }
    if constexpr (kRowGradient) {
      const float scale = kGeneral ? parameters.scalars.scale_of(call.attention.score, place.b)
                                   : parameters.scalars.scale;
      if (parameters.row_gradient.array.data) {
        send_rows<Element, kValueBoxBytes>(outbox, row_gradient, {scale, scale},
                                           parameters.row_gradient, place.b, head, place.row);
      }
    }
    if constexpr (kGeneral && !kOwnsKeys) {
      if (call.scale_gradient) write_scale_gradient<Element>(call, place, row_gradient);
    }
  }

  JAXFLASH_DEVICE static void consume(const BackwardParameters& parameters, Shared& shared,
                                      int warp) {
    const Attention& attention = parameters.call.attention;
    const int group = warp / kGroupWarps;
    const bool fused = kCanFuse && parameters.call.query_accumulator;
    const Turns<kGroups> turns(group, Config::kTurns);

    Fragment<kHeadSize> row_gradient;
    Fragment<kValueSize> value_gradient;
    clear(row_gradient);
    clear(value_gradient);
    QueryStatistics<2> row_statistics{};

    unsigned item = 0;
    int next_flags = shared.steps.await(0);
    WarpSpans spans = shared.steps.spans_of(attention.mask, parameters.plan, 0, warp);
    for (unsigned step = 0;; ++step) {
      const int flags = next_flags;
      if (flags & (Step::kFirst | Step::kStop)) {
        if (flags & Step::kStop) break;
        if constexpr (!kOwnsKeys) {
          const Place place = shared.steps.place_of(step, warp);
          row_statistics.load(parameters.call, parameters.delta, place, place.row + row_in_warp(0),
                              8);
        }
        shared.row_ring.await(item);
      }
      const bool first = flags & Step::kFirst;
      const bool last = flags & Step::kLast;
      const unsigned stage = step % kStages;

      shared.column_ring.await(step);
      auto statistics = [&] {
        if constexpr (kOwnsKeys) {
          return ColumnStatistics<kColumns, Config::kEarly>(shared.statistics[stage]);
        } else {
          return RowStatistics{row_statistics};
        }
      }();
      Scores scores;
      Scores cotangents;
      turns.take();
      start_dot_products<Element>(scores, shared.rows, group * kGroupRows, shared.columns[stage]);
      if constexpr (kRowGradient) {
        start_dot_products<Element>(cotangents, shared.row_values, group * kGroupRows,
                                    shared.column_values[stage]);
      }
      turns.pass();

      if (!kOwnsKeys && first) row_statistics.settle();
      FragmentBits<kColumns> visible;
      if (flags & Step::kPartial) {
        visible = shared.steps.visible(attention.mask, spans, step, flags, warp);
      }
      const auto hide = [&] {
        if (flags & Step::kPartial) visible.fill_others(scores, -INFINITY);
      };

      if constexpr (kGeneral) {
        const Place place = shared.steps.place_of(step, warp);
        const auto terms = LogitTerms::of<kSide>(attention, parameters.scalars, place);
        finish_products<0>(scores);
        if constexpr (kRowGradient) pin(cotangents);
        differentiate<Element, kSide, kRowGradient, kValueGradient>(
            parameters.call, parameters.scalars, place, terms, statistics, hide, scores,
            cotangents);
        if (fused) shared.score_gradient_ring.acquire(step);
      } else {
        finish_products<kRowGradient>(scores);
        hide();
        restore_probabilities(scores, parameters.scalars.scale, statistics);
        if constexpr (kRowGradient) {
          if (fused) shared.score_gradient_ring.acquire(step);
          finish_products<0>(cotangents);
          cotangents.each([&](float& x, int half, int slot) {
            x = scores(half, slot) * (x - statistics.delta(half, slot));
          });
        }
      }

      PackedScores weights;
      PackedScores score_gradients;
      if constexpr (kValueGradient) weights.assign(scores);
      if constexpr (kRowGradient) score_gradients.assign(cotangents);
      turns.take();
      if constexpr (kValueGradient) {
        start_weighted_sum(value_gradient, !first, weights, shared.column_values[stage]);
      }
      if constexpr (kCanFuse) {
        if (fused) shared.score_gradients[step % kGroups].store(score_gradients, warp * kWarpRows);
      }
      if constexpr (kRowGradient) {
        start_weighted_sum(row_gradient, !first, score_gradients, shared.columns[stage]);
      }
      turns.pass();

      if (fused) {
        ptx::fence_proxy_async(ptx::space_shared);
        shared.score_gradient_ring.publish(step);
      }
      // A group's steps are those of its own parity. An item's last step cannot wait.
      const bool own_step = step % kGroups == group;
      const bool adds = fused && (own_step ? last : !first);
      const auto release_rows = [&] {
        if (last) shared.row_ring.release(item++);
      };
      if (!adds) release_rows();
      next_flags = shared.steps.await(step + 1);
      if (last) spans = shared.steps.spans_of(attention.mask, parameters.plan, step + 1, warp);

      if constexpr (kValueGradient) finish_products<0>(value_gradient, weights);
      if constexpr (kRowGradient) finish_products<0>(row_gradient, score_gradients);
      shared.column_ring.release(step);
      if (adds) {
        add_query_gradient(parameters.call, shared, warp, own_step ? step : step - 1, release_rows);
      }
      if (last) {
        write_item(parameters, shared.outboxes[warp], shared.steps.place_of(step, warp),
                   row_gradient, value_gradient);
      }
    }
    Box::drain();
  }
};

template <class Config>
__global__ void __launch_bounds__(Roles<Backward<Config>::kGroups>::kThreads, 1)
    backward_kernel(const __grid_constant__ BackwardParameters parameters) {
  using Kernel = Backward<Config>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.row_ring.initialize(Kernel::kWarps);
    shared.column_ring.initialize(Kernel::kWarps);
    shared.score_gradient_ring.initialize(kGroupWarps, Kernel::kWarps);
  }
  Roles<Kernel::kGroups>::play([&] { Kernel::plan(parameters, shared); },
                               [&] { Kernel::load(parameters, shared); },
                               [&](int warp) { Kernel::consume(parameters, shared, warp); });
}

// `counter` is one of `prepared`'s, which no other launch uses.
template <class Config>
Status launch_backward(const BackwardCall& call, const Prepared& prepared, int* counter,
                       const Queue& queue) {
  using Kernel = Backward<Config>;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  BackwardParameters parameters{.call = call,
                                .scalars = Scalars::of(attention),
                                .plan = prepared.plan,
                                .delta = static_cast<const float*>(prepared.delta)};

  struct Arrays {
    const Tokens& tokens;
    const TokenArray& heads;
    const TokenArray& values;
  };
  const Arrays queries{attention.mask.queries, attention.query, call.output_cotangent};
  const Arrays keys{attention.mask.keys, attention.key, attention.value};
  const Arrays& rows = Kernel::kOwnsKeys ? keys : queries;
  const Arrays& columns = Kernel::kOwnsKeys ? queries : keys;
  JAXFLASH_TRY(Kernel::RowTile::describe(parameters.rows, rows.heads, shape.batch, rows.tokens));
  JAXFLASH_TRY(
      Kernel::RowValueTile::describe(parameters.row_values, rows.values, shape.batch, rows.tokens));
  JAXFLASH_TRY(
      Kernel::ColumnTile::describe(parameters.columns, columns.heads, shape.batch, columns.tokens));
  JAXFLASH_TRY(Kernel::ColumnValueTile::describe(parameters.column_values, columns.values,
                                                 shape.batch, columns.tokens));
  JAXFLASH_TRY(parameters.row_gradient.describe<Kernel::kHeadSize>(
      Kernel::kOwnsKeys ? call.key_gradient : call.query_gradient, shape.batch));
  JAXFLASH_TRY(
      parameters.value_gradient.describe<Kernel::kValueSize>(call.value_gradient, shape.batch));
  JAXFLASH_TRY(Schedule::make(attention, rows.tokens.count, Kernel::kRows,
                              Kernel::kOwnsKeys ? call.key_gradient.heads : shape.heads,
                              queue.device, counter, parameters.schedule));
  return launch(queue, backward_kernel<Config>, parameters.schedule.blocks(queue.device),
                Roles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

}  // namespace jaxflash::cuda::sm90
