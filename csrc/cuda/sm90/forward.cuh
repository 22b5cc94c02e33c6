// The Hopper forward kernel.
//
// Each consumer warpgroup owns 64 queries. In step n it starts the dot products of step n and the
// weighted sum of step n - 1, and takes the softmax of the first while the second runs. Steps
// follow one another across items, so an item's output leaves during the next one's first step.
#pragma once

#include "cuda/sm90/config.h"
#include "cuda/sm90/pipeline.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile/logits.cuh"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/visibility.cuh"

namespace jaxflash::cuda::sm90 {

struct ForwardParameters {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  ForwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
};

template <class Config>
struct Forward {
  using Element = typename Config::Element;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kGroups = Config::kTiling.groups;
  static constexpr int kStages = Config::kTiling.stages;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kColumns = Config::kTiling.columns;
  static constexpr int kValueSize = Config::kWidths.value;
  static constexpr Side kSide = Side::kQueries;

  using QueryTile = SharedTile<kGroupRows, Config::kWidths.head>;
  using KeyTile = SharedTile<kColumns, Config::kWidths.head>;
  using ValueTile = SharedTile<kColumns, kValueSize>;

  struct Shared {
    QueryTile queries[kGroups];
    KeyTile keys[kStages];
    ValueTile values[kStages];
    StepLog<kStages> steps;
    Ring<1> query_rings[kGroups];  // one use an item
    Ring<kStages> key_ring;        // one use a step; also publishes `steps`
    Ring<kStages> value_ring;      // one use a step
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  JAXFLASH_DEVICE static void produce(const ForwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    unsigned step = 0;
    unsigned item = 0;
    TileSource keys{};
    TileSource values{};  // They trail the keys by one step, as their use does.

    const auto queries = [&](const Place& place, int group) {
      return TileSource{SequenceOrigin::of(attention.mask.queries, place.b), place.b, place.head,
                        place.row + group * kGroupRows};
    };
    const auto load_values = [&] {
      shared.value_ring.acquire(step - 1);
      shared.value_ring.publish(step - 1, ValueTile::kBytes, [&](uint64_t* barrier) {
        shared.values[(step - 1) % kStages].load(parameters.value, values, barrier);
      });
    };
    const auto begin = [&](const Place& place) {
      keys = {SequenceOrigin::of(attention.mask.keys, place.b), place.b,
              attention.shape.key_head_of(place.head)};
      // The queries' buffers come free only just before they are needed again.
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        const TileSource source = queries(place, group);
        if (elected()) QueryTile::prefetch_to_l2(parameters.query, source);
      }
    };
    const auto emit = [&](const Step& next) {
      if constexpr (kGeneral) prefetch_arrays<kSide, kRows, kColumns>(attention, next);
      keys.token = next.place.column;
      shared.key_ring.acquire(step);
      shared.key_ring.publish(step, KeyTile::kBytes, [&](uint64_t* barrier) {
        shared.keys[step % kStages].load(parameters.key, keys, barrier);
        shared.steps[step] = next;
      });
      if (step > 0) load_values();
      values = keys;
      ++step;
      if (!(next.flags & Step::kFirst)) return;
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        const TileSource source = queries(next.place, group);
        shared.query_rings[group].acquire(item);
        shared.query_rings[group].publish(item, QueryTile::kBytes, [&](uint64_t* barrier) {
          shared.queries[group].load(parameters.query, source, barrier);
        });
      }
      ++item;
    };
    for_each_step<kSide, kRows, kColumns, kGeneral>(attention.mask, parameters.plan,
                                                    parameters.schedule, begin, emit);
    shared.key_ring.acquire(step);
    shared.key_ring.publish(step, 0, [&](uint64_t*) { shared.steps[step].flags = Step::kStop; });
    load_values();
  }

  JAXFLASH_DEVICE static void write_item(const ForwardParameters& parameters, const Place& place,
                                         const OnlineSoftmax& softmax, float factor,
                                         const Fragment<kValueSize>& output) {
    const Shape& shape = parameters.call.attention.shape;
    const float sink =
        per_head(parameters.call.attention.score.sinks, shape, place.b, place.head, -INFINITY);
    float* const lse = static_cast<float*>(parameters.call.lse);
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const FinishedRow<float> finished = softmax.finish(half, factor, sink);
      factors[half] = finished.output_factor * (kGeneral ? parameters.scalars.keep_factor : 1.0f);
      const int row = place.row + row_in_warp(half);
      if (lane_column() == 0 && row < shape.queries) {
        lse[shape.row_offset(place.b, place.head, row)] = finished.lse;
      }
    }
    store_rows<Element>(output, factors, parameters.call.output, place.b, place.head, place.row);
  }

  JAXFLASH_DEVICE static void consume(const ForwardParameters& parameters, Shared& shared,
                                      int warp) {
    const Attention& attention = parameters.call.attention;
    const int group = warp / kGroupWarps;
    const Turns<kGroups> turns(group, Config::kTurns);

    // These describe the step before. Step 0 sums zero weights, and throws the result away.
    Fragment<kValueSize> output;
    PackedFragment<Element, kColumns> weights;
    clear(output);
    clear(weights);
    OnlineSoftmax softmax;
    float factor = parameters.scalars.scale;
    bool accumulate = false;

    unsigned item = 0;
    unsigned step = 0;
    for (;; ++step) {
      shared.key_ring.await(step);
      const int flags = uniform(shared.steps[step].flags);
      if (flags & Step::kStop) break;
      const bool first = flags & Step::kFirst;
      if (first) shared.query_rings[group].await(item);

      Fragment<kColumns> scores;
      turns.take();
      start_dot_products<Element>(scores, shared.queries[group], 0, shared.keys[step % kStages]);
      if (step > 0) shared.value_ring.await(step - 1);
      start_weighted_sum(output, accumulate, weights, shared.values[(step - 1) % kStages]);
      turns.pass();

      FragmentBits<kColumns> visible;
      if (flags & Step::kPartial) {
        const Place place = shared.steps.place_of(step, warp);
        visible = visible_elements<kSide, kColumns>(attention.mask, parameters.plan, place);
        if (kGeneral && flags & Step::kReadMask) {
          apply_mask_array<kSide>(attention.mask.array, place, visible);
        }
      }

      finish_products<1>(scores);
      shared.key_ring.release(step);
      if (flags & Step::kLast) shared.query_rings[group].release(item++);

      const OnlineSoftmax previous = softmax;
      const float previous_factor = factor;
      if (first) softmax = {};
      if constexpr (kGeneral) {
        factor = make_logits<Element, kSide>(attention, parameters.scalars,
                                             shared.steps.place_of(step, warp), scores,
                                             [](float, int, int) {});
      }
      if (flags & Step::kPartial) visible.fill_others(scores, -INFINITY);
      float corrections[2];
      softmax.update(scores, factor, corrections);
      if (kGeneral && attention.dropout.seeds) {
        each_dropout_decision<kSide, kColumns>(attention, shared.steps.place_of(step, warp),
                                               [&](bool kept, int half, int slot) {
                                                 if (!kept) scores(half, slot) = 0;
                                               });
      }

      pin(scores);
      finish_products<0>(output, weights);
      if (step > 0) shared.value_ring.release(step - 1);
      weights.assign(scores);
      if (first) {
        if (step > 0) {
          write_item(parameters, shared.steps.place_of(step - 1, warp), previous, previous_factor,
                     output);
        }
      } else if (!Config::kSkipRescale ||
                 __any_sync(kAllLanes, corrections[0] != 1 || corrections[1] != 1)) {
        output.each([&](float& x, int half, int) { x *= corrections[half]; });
      }
      accumulate = !first;
    }

    shared.value_ring.await(step - 1);
    start_weighted_sum(output, accumulate, weights, shared.values[(step - 1) % kStages]);
    finish_products<0>(output, weights);
    write_item(parameters, shared.steps.place_of(step - 1, warp), softmax, factor, output);
  }
};

template <class Config>
__global__ void __launch_bounds__(Roles<Forward<Config>::kGroups>::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParameters parameters) {
  using Kernel = Forward<Config>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    for (auto& ring : shared.query_rings) ring.initialize(kGroupWarps);
    shared.key_ring.initialize(Kernel::kGroups * kGroupWarps);
    shared.value_ring.initialize(Kernel::kGroups * kGroupWarps);
  }
  Roles<Kernel::kGroups>::play([&] { Kernel::produce(parameters, shared); },
                               [&](int warp) { Kernel::consume(parameters, shared, warp); });
}

template <class Config>
Status launch_forward(const ForwardCall& call, const Prepared& prepared, const Queue& queue) {
  using Kernel = Forward<Config>;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const Mask& mask = attention.mask;
  ForwardParameters parameters{
      .call = call, .scalars = Scalars::of(attention), .plan = prepared.plan};
  JAXFLASH_TRY(Kernel::QueryTile::describe(parameters.query, attention.query, shape.batch, mask.queries));
  JAXFLASH_TRY(Kernel::KeyTile::describe(parameters.key, attention.key, shape.batch, mask.keys));
  JAXFLASH_TRY(Kernel::ValueTile::describe(parameters.value, attention.value, shape.batch, mask.keys));
  JAXFLASH_TRY(Schedule::make(attention, shape.queries, Kernel::kRows, shape.heads, queue.device,
                              prepared.counters, parameters.schedule));
  return launch(queue, forward_kernel<Config>, parameters.schedule.blocks(queue.device),
                Roles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

}  // namespace jaxflash::cuda::sm90
