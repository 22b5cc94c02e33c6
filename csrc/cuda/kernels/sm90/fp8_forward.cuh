// The FP8 forward kernel.
//
// The tensor cores add FP8 products with only 13 bits after the largest one's point, so a long sum
// would stop growing. Each step's weighted sum therefore starts from zero, and joins the float32
// total in the multiply-add that rescales it anyway.
//
// Tiles of FP8 are described as tiles of half as many 16-bit elements.
#pragma once

#include "core/score_rule.h"
#include "cuda/kernels/sm90/epilogue.cuh"
#include "cuda/kernels/sm90/fp8_softmax.cuh"
#include "cuda/kernels/sm90/queries.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace jaxflash::cuda::sm90 {

struct Fp8Parameters {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  Destination output;
  ForwardCall call;
  float scale;
  Plan plan;
  Schedule schedule;
  // Whether products accumulate. If ptxas knew that they do not, it would give each its own
  // registers, and run out.
  bool never = false;
};

template <int kWidth>
struct Fp8Forward {
  static constexpr int kGroups = kWidth <= 128 ? 3 : 2;
  static constexpr int kStages = kWidth <= 128 ? 3 : 2;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kColumns = kWidth == 64 ? 160 : 128;
  static constexpr int kChunk = smaller(kWidth, 128);  // of the weighted sum, from one product

  using QueryTile = SharedTile<kGroupRows, kWidth / 2>;
  using KeyTile = SharedTile<kColumns, kWidth / 2>;
  using ValueTile = SharedTile<kWidth, round_up(kColumns / 2, 32)>;
  using Steps =
      TileScheduler<Side::kQueries, kRows, kColumns, kWarpRows, false, false, kStages + 2>;
  using Epilogue = EpilogueBuffer<WarpTile<kWidth>::kBytes>;

  struct Shared {
    QueryTile queries[kGroups];
    KeyTile keys[kStages];
    ValueTile values[kStages];
    Epilogue epilogues[kWarps];
    Steps steps;
    Pipeline<1> query_pipelines[kGroups];  // one use an item
    // One use a step. The first commits the values of the step before too, which come free later.
    Pipeline<kStages> key_pipeline;
    Pipeline<kStages> value_pipeline;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);

  JAXFLASH_DEVICE static void load(const Fp8Parameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    unsigned item = 0;
    int values_entry = 0;
    int values_column = 0;
    const auto load_values = [&](unsigned step) {
      if (step == 0) return shared.key_pipeline.producer_commit(step);
      shared.value_pipeline.producer_acquire(step - 1);
      shared.key_pipeline.producer_commit(step, ValueTile::kBytes, [&](uint64_t* barrier) {
        shared.values[(step - 1) % kStages].load(parameters.value, {{0, values_entry}}, barrier, 0,
                                                 values_column / 2);
      });
    };
    const unsigned steps = shared.steps.follow([&](unsigned step, const Step& next) {
      const TileCoord& coord = next.coord;
      const int head = attention.shape.key_head_of(coord.head);
      const TileSource keys{SequenceOrigin::of(attention.mask.keys, coord.b), head, coord.column};
      shared.key_pipeline.producer_acquire(step);
      shared.key_pipeline.producer_commit(step, KeyTile::kBytes, [&](uint64_t* barrier) {
        shared.keys[step % kStages].load(parameters.key, keys, barrier);
      });
      load_values(step);
      values_entry = coord.b * attention.shape.key_heads + head;
      values_column = coord.column;
      if (next.flags & Step::kFirst) load_queries(parameters, shared, next, item++);
    });
    shared.key_pipeline.producer_acquire(steps);
    shared.key_pipeline.producer_commit(steps);
    load_values(steps);
  }

  JAXFLASH_DEVICE static void consume(const Fp8Parameters& parameters, Shared& shared, int warp) {
    const Attention& attention = parameters.call.attention;
    const int group = warp / kGroupWarps;
    const auto descale = [&](const Descales& descales, const TileCoord& coord) {
      return descales.of<float>(coord.b, attention.shape.key_head_of(coord.head));
    };

    const PingPongBarrier<kGroups> ping_pong(group, true);

    unsigned step = 0;
    shared.key_pipeline.consumer_wait(0);
    for (unsigned item = 0; !(shared.steps.wait(step) & Step::kStop); ++item) {
      const auto scale = [&] {
        return parameters.scale *
               descale(attention.score.score_descales, shared.steps.coord_of(step));
      };
      const bool defers = __all_sync(kAllLanes, can_defer(scale()));
      const float factor =
          __uint_as_float(in_uniform_register(__float_as_uint(defers ? scale() : 1.0f)));
      Fragment<kWidth> output;
      clear(output);
      Fp8Softmax softmax;
      shared.query_pipelines[group].consumer_wait(item);
      __syncwarp();

      // This takes the chunks of a step's weighted sum in turn, and then the next step's scores.
      // After an item's last step the scores are thrown away.
      Fragment<kColumns> scores;
      const auto start_scores = [&](unsigned of_step, bool accumulate) {
        start_fp8_products(scores, accumulate, shared.queries[group],
                           shared.keys[of_step % kStages]);
      };
      start_scores(step, false);
      const auto flags_of = [&](unsigned of_step) {
        return in_uniform_register(shared.steps.flags_of(of_step)) | (defers ? 0 : Step::kPartial);
      };
      int flags = flags_of(step);
      finish_products<0>(scores);
      for (bool last = false; !last; ++step) {
        last = flags & Step::kLast;
        shared.key_pipeline.consumer_release(step);
        if (__builtin_expect(flags & Step::kPartial, false)) {
          if (!defers) {
            const float whole = scale();
            scores.each([&](float& x, int, int) { x *= whole; });
          }
          const WarpSpans spans =
              shared.steps.spans_of(attention.mask, parameters.plan, step, warp);
          shared.steps.visible(attention.mask, parameters.plan, spans, step, flags, warp)
              .fill_others(scores, -INFINITY);
        }
        float corrections[2];
        Fp8Fragment<kColumns> weights;
        softmax.weigh(scores, factor, corrections, weights);
        shared.key_pipeline.consumer_wait(step + 1);

        pin(weights);
        ping_pong.wait();
#pragma unroll
        for (int first = 0; first < kWidth; first += kChunk) {
          start_fp8_sum<kChunk>(scores, parameters.never, weights, shared.values[step % kStages],
                                first);
          finish_products<0>(scores, weights);
          scores.each([&](float x, int half, int slot) {
            if (slot >= kChunk / 4) return;
            float& total = output(half, first / 4 + slot);
            total = fmaf(total, corrections[half], x);
          });
          pin(output);
        }
        start_scores(step + 1, parameters.never);
        ping_pong.arrive();
        shared.value_pipeline.consumer_release(step);
        flags = flags_of(step + 1);
        finish_products<0>(scores);
      }
      shared.query_pipelines[group].consumer_release(item);

      const TileCoord coord = shared.steps.coord_of(step - 1, warp);
      const StoredRows rows{coord.b, 0, attention.shape.queries};
      float factors[2];
      const float gain = descale(attention.score.value_descales, coord);
      finish_rows(softmax, parameters.call, rows, coord, factor,
                  {gain * softmax.lowering(0), gain * softmax.lowering(1)}, factors);
      Epilogue::drain();
      send_rows<__nv_bfloat16>(shared.epilogues[warp], output, factors, parameters.output, rows,
                               coord.head, coord.row);
    }
    Epilogue::drain();
  }
};

template <int kWidth>
__global__ void __launch_bounds__(WarpRoles<Fp8Forward<kWidth>::kGroups>::kThreads, 1)
    fp8_kernel(const __grid_constant__ Fp8Parameters parameters, const Dependency dependency) {
  using Kernel = Fp8Forward<kWidth>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    for (auto& pipeline : shared.query_pipelines) pipeline.initialize(kGroupWarps);
    shared.key_pipeline.initialize(Kernel::kWarps, 2);
    shared.value_pipeline.initialize(Kernel::kWarps);
  }
  WarpRoles<Kernel::kGroups>::run(
      dependency,
      [&] {
        shared.steps.run(parameters.call.attention.mask, parameters.plan, parameters.schedule,
                         [](const TileCoord&) {});
      },
      [&] { Kernel::load(parameters, shared); }, [](int) {},
      [&](int warp) { Kernel::consume(parameters, shared, warp); });
}

}  // namespace jaxflash::cuda::sm90
