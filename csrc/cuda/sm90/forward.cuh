// The Hopper forward kernel.
//
// Each consumer warpgroup owns 64 queries. In step n it starts the dot products of step n and the
// weighted sum of step n - 1, and takes the softmax of the first while the second runs. Steps
// follow one another across items, so an item's output leaves during the next one's first step.
#pragma once

#include "cuda/sm90/config.h"
#include "cuda/sm90/outbox.cuh"
#include "cuda/sm90/planner.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "cuda/tile/logits.cuh"
#include "cuda/tile/online_softmax.cuh"
#include "cuda/tile/visibility.cuh"

namespace jaxflash::cuda::sm90 {

// Most steps need no mask and leave the softmax's origins alone. If at most one of these stands
// between their scores and their weights, they take one straight run of instructions, in which the
// arithmetic hides behind the exponentials.
enum class Shortcut { kNone, kScale, kCap, kAlibi };

inline Shortcut shortcut_for(const Attention& attention) {
  const Score& score = attention.score;
  if (score.bias.data || attention.dropout.seeds || score.scales || !can_defer(score.scale)) {
    return Shortcut::kNone;
  }
  if (score.softcap == 0) return score.alibi_slopes ? Shortcut::kAlibi : Shortcut::kScale;
  return !score.alibi_slopes && can_defer(score.softcap) ? Shortcut::kCap : Shortcut::kNone;
}

struct ForwardParameters {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  Destination output;
  ForwardCall call;
  Scalars scalars;
  Shortcut shortcut;
  Plan plan;
  Schedule schedule;
  uint32_t zero = 0;  // see `replace_weights`
};

template <class Config>
struct Forward {
  using Element = typename Config::Element;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr int kGroups = Config::kTiling.groups;
  static constexpr int kStages = Config::kTiling.stages;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kColumns = Config::kTiling.columns;
  static constexpr int kValueSize = Config::kWidths.value;
  static constexpr Side kSide = Side::kQueries;

  using QueryTile = SharedTile<kGroupRows, Config::kWidths.head>;
  using KeyTile = SharedTile<kColumns, Config::kWidths.head>;
  using ValueTile = SharedTile<kColumns, kValueSize>;
  using Scores = Fragment<kColumns>;
  using Weights = PackedFragment<Element, kColumns>;
  using Steps = Planner<kSide, kRows, kColumns, kGeneral, kStages + 2>;
  using Box =
      OutboxIfRoom<WarpTile<kValueSize>::kBytes, kWarps,
                   kGroups * QueryTile::kBytes + kStages*(KeyTile::kBytes + ValueTile::kBytes)>;

  struct Shared {
    QueryTile queries[kGroups];
    KeyTile keys[kStages];
    ValueTile values[kStages];
    Box outboxes[kWarps];
    Steps steps;
    Ring<1> query_rings[kGroups];  // one use an item
    Ring<kStages> key_ring;        // one use a step
    Ring<kStages> value_ring;      // one use a step, for the values of the step before
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  JAXFLASH_DEVICE static TileSource queries_of(const Mask& mask, const Place& place, int group) {
    return {SequenceOrigin::of(mask.queries, place.b), place.head, place.row + group * kGroupRows};
  }

  JAXFLASH_DEVICE static void plan(const ForwardParameters& parameters, Shared& shared) {
    const Mask& mask = parameters.call.attention.mask;
    shared.steps.plan(mask, parameters.plan, parameters.schedule, [&](const Place& place) {
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        // The queries' buffers come free only just before they are needed again.
        const TileSource source = queries_of(mask, place, group);
        if (elected()) QueryTile::prefetch_to_l2(parameters.query, source);
      }
    });
  }

  JAXFLASH_DEVICE static void load(const ForwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    unsigned item = 0;
    TileSource keys{};
    TileSource values{};

    const auto load_values = [&](unsigned step) {
      if (step == 0) return shared.value_ring.publish(step);
      shared.value_ring.acquire(step);
      shared.value_ring.publish(step, ValueTile::kBytes, [&](uint64_t* barrier) {
        shared.values[step % kStages].load(parameters.value, values, barrier);
      });
    };
    load_values(shared.steps.follow([&](unsigned step, const Step& next) {
      const Place& place = next.place;
      Steps::prefetch_arrays(attention, next);
      if (next.flags & Step::kFirst) {
        keys = {SequenceOrigin::of(attention.mask.keys, place.b),
                attention.shape.key_head_of(place.head)};
      }
      keys.token = place.column;
      shared.key_ring.acquire(step);
      shared.key_ring.publish(step, KeyTile::kBytes, [&](uint64_t* barrier) {
        shared.keys[step % kStages].load(parameters.key, keys, barrier);
      });
      load_values(step);
      values = keys;
      if (!(next.flags & Step::kFirst)) return;
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        const TileSource source = queries_of(attention.mask, place, group);
        shared.query_rings[group].acquire(item);
        shared.query_rings[group].publish(item, QueryTile::kBytes, [&](uint64_t* barrier) {
          shared.queries[group].load(parameters.query, source, barrier);
        });
      }
      ++item;
    }));
  }

  JAXFLASH_DEVICE static void write_item(const ForwardParameters& parameters, Box& outbox,
                                         const Place& place, const OnlineSoftmax& softmax,
                                         float factor, const Fragment<kValueSize>& output) {
    float factors[2];
    softmax.finish(parameters.call, place, factor, kGeneral ? parameters.scalars.keep_factor : 1.0f,
                   factors);
    outbox.drain();
    send_rows<Element>(outbox, output, factors, parameters.output, place.b, place.head, place.row);
  }

  JAXFLASH_DEVICE static void consume(const ForwardParameters& parameters, Shared& shared,
                                      int warp) {
    const Attention& attention = parameters.call.attention;
    const int group = warp / kGroupWarps;
    const Turns<kGroups> turns(group, Config::kTurns);

    // These describe the step before. Step 0 sums zero weights, and throws the result away.
    Fragment<kValueSize> output;
    Weights weights;
    clear(output);
    clear(weights);
    OnlineSoftmax softmax;
    float factor = parameters.scalars.scale;
    bool accumulate = false;
    LogitTerms terms{};

    unsigned item = 0;
    unsigned step = 0;
    const auto start_output = [&] {
      shared.value_ring.await(step);
      start_weighted_sum(output, accumulate, weights, shared.values[step % kStages]);
    };
    const auto finish_output = [&] {
      finish_products<0>(output, weights);
      shared.value_ring.release(step);
    };
    const auto write_output = [&](float its_factor) {
      write_item(parameters, shared.outboxes[warp], shared.steps.place_of(step - 1, warp), softmax,
                 its_factor, output);
    };
    const auto keep_all = [](int, int) { return true; };
    // Calls `use(keeps)` with dropout's decisions.
    const auto with_dropout = [&](auto use) {
      if (!kGeneral || !attention.dropout.seeds) return use(keep_all);
      const FragmentDropout<kSide> dropout(attention, shared.steps.place_of(step, warp));
      return use([&](int half, int slot) { return dropout.keeps(half, slot); });
    };

    const auto start_products = [&](Scores& scores) {
      shared.key_ring.await(step);
      turns.take();
      start_dot_products<Element>(scores, shared.queries[group], 0, shared.keys[step % kStages]);
      start_output();
      turns.pass();
    };
    const auto finish_scores = [&](Scores& scores) {
      finish_products<1>(scores);
      shared.key_ring.release(step);
    };
    const Shortcut shortcut = kGeneral ? parameters.shortcut : Shortcut::kScale;
    // Calls `then()` in each branch, so that the compiler interleaves it with the arithmetic.
    const auto take_shortcut = [&](Scores& scores, auto then) {
      if (shortcut == Shortcut::kCap) {
        apply_cap(parameters.scalars, terms.scale, scores, [](float, int, int) {});
        return then();
      }
      if (shortcut == Shortcut::kAlibi) {
        apply_alibi(terms, shared.steps.place_of(step).column, factor, scores);
        return then();
      }
      return then();
    };

    int next_flags = shared.steps.await(0);
    WarpSpans spans = shared.steps.spans_of(attention.mask, parameters.plan, 0, warp);
    for (;; ++step) {
      const int flags = next_flags;
      const bool first = flags & Step::kFirst;
      const float previous_factor = factor;
      Scores scores;
      Weights fresh;
      bool done;  // whether `fresh` has this step's weights; if not, `scores` has its logits
      if (Config::kShortcuts && flags == 0 && shortcut != Shortcut::kNone) {
        start_products(scores);
        next_flags = shared.steps.await(step + 1);
        finish_scores(scores);
        if constexpr (!Config::kOverlap) finish_output();
        Scores logits = scores;
        done = softmax.is_settled() && take_shortcut(logits, [&] {
                 return softmax.try_weights(logits, factor, keep_all, fresh);
               });
        if (!done) take_shortcut(scores, [] {});
      } else {
        if (flags & Step::kStop) break;
        if (first) shared.query_rings[group].await(item);
        start_products(scores);
        FragmentBits<kColumns> visible;
        if (flags & Step::kPartial) {
          visible = shared.steps.visible(attention.mask, spans, step, flags, warp);
        }
        if (kGeneral && first) {
          terms = LogitTerms::of<kSide>(attention, parameters.scalars,
                                        shared.steps.place_of(step, warp));
        }
        next_flags = shared.steps.await(step + 1);
        if (flags & Step::kLast) {
          spans = shared.steps.spans_of(attention.mask, parameters.plan, step + 1, warp);
        }
        finish_scores(scores);
        if (flags & Step::kLast) shared.query_rings[group].release(item++);
        if constexpr (kGeneral) {
          factor = make_logits<Element, kSide>(attention.score, parameters.scalars, terms,
                                               shared.steps.place_of(step, warp), scores,
                                               [](float, int, int) {});
        }
        if (flags & Step::kPartial) visible.fill_others(scores, -INFINITY);
        if constexpr (!Config::kOverlap) finish_output();
        done = !first && softmax.is_settled() && with_dropout([&](auto keeps) {
          return softmax.try_weights(scores, factor, keeps, fresh);
        });
      }
      if constexpr (Config::kOverlap) finish_output();
      if (done) {
        if constexpr (Config::kOverlap) {
          replace_weights(weights, fresh, parameters.zero);
        } else {
          weights = fresh;
        }
      } else {
        if (first) {
          if (step > 0) write_output(previous_factor);
          softmax = {};
        }
        const auto rescale = [&](const float (&corrections)[2]) {
          if (!first) output.each([&](float& x, int half, int) { x *= corrections[half]; });
        };
        with_dropout(
            [&](auto keeps) { softmax.make_weights(scores, factor, keeps, rescale, weights); });
      }
      accumulate = !first;
    }

    start_output();
    finish_output();
    write_output(factor);
    Box::drain();
  }
};

template <class Config>
__global__ void __launch_bounds__(Roles<Forward<Config>::kGroups>::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParameters parameters) {
  using Kernel = Forward<Config>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    for (auto& ring : shared.query_rings) ring.initialize(kGroupWarps);
    shared.key_ring.initialize(Kernel::kWarps);
    shared.value_ring.initialize(Kernel::kWarps);
  }
  Roles<Kernel::kGroups>::play([&] { Kernel::plan(parameters, shared); },
                               [&] { Kernel::load(parameters, shared); },
                               [&](int warp) { Kernel::consume(parameters, shared, warp); });
}

template <class Config>
Status launch_forward(const ForwardCall& call, const Prepared& prepared, const Queue& queue) {
  using Kernel = Forward<Config>;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const Mask& mask = attention.mask;
  ForwardParameters parameters{.call = call,
                               .scalars = Scalars::of(attention),
                               .shortcut = shortcut_for(attention),
                               .plan = prepared.plan};
  JAXFLASH_TRY(
      Kernel::QueryTile::describe(parameters.query, attention.query, shape.batch, mask.queries));
  JAXFLASH_TRY(Kernel::KeyTile::describe(parameters.key, attention.key, shape.batch, mask.keys));
  JAXFLASH_TRY(
      Kernel::ValueTile::describe(parameters.value, attention.value, shape.batch, mask.keys));
  JAXFLASH_TRY(parameters.output.describe<Kernel::kValueSize>(call.output, shape.batch));
  JAXFLASH_TRY(Schedule::make(attention, shape.queries, Kernel::kRows, shape.heads, queue.device,
                              prepared.counters, parameters.schedule));
  return launch(queue, forward_kernel<Config>, parameters.schedule.blocks(queue.device),
                Roles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

}  // namespace jaxflash::cuda::sm90
