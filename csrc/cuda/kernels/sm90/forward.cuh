// The Hopper forward kernel, and its producer warps.
#pragma once

#include "cuda/kernels/sm90/forward_consumer.cuh"
#include "cuda/kernels/sm90/key_reader.cuh"
#include "cuda/kernels/sm90/queries.cuh"

namespace jaxflash::cuda::sm90 {

template <class Config>
struct ForwardProducers {
  using Kernel = Forward<Config>;
  using Shared = typename Kernel::Shared;
  using Steps = typename Kernel::Steps;
  static constexpr int kStages = Kernel::kStages;

  JAXFLASH_DEVICE static void schedule(const ForwardParameters& parameters, Shared& shared) {
    const Mask& mask = parameters.call.attention.mask;
    shared.steps.run(mask, parameters.plan, parameters.schedule,
                     [&](const TileCoord& coord) { prefetch_queries(parameters, shared, coord); });
  }

  JAXFLASH_DEVICE static void load_keys(const ForwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    KeyReader<Kernel::kColumns> reader(attention, parameters.plan);
    unsigned item = 0;
    const unsigned steps = shared.steps.follow([&](unsigned step, const Step& next) {
      reader.find(next);
      shared.key_pipeline.producer_acquire(step);
      reader.load(shared.keys[step % kStages], parameters.key, attention.key, shared.pipeline,
                  step);
      if (next.flags & Step::kFirst) load_queries(parameters, shared, next, item++);
    });
    shared.key_pipeline.producer_acquire(steps);
    shared.pipeline.producer_commit(steps);
  }

  JAXFLASH_DEVICE static void load_values(const ForwardParameters& parameters, Shared& shared) {
    const Attention& attention = parameters.call.attention;
    KeyReader<Kernel::kColumns> reader(attention, parameters.plan);
    shared.pipeline.producer_commit(0);
    for (unsigned step = 1;; ++step) {
      const int flags = shared.steps.wait(step - 1);
      if (flags & Step::kStop) return;
      const Step before{shared.steps.coord_of(step - 1), flags};
      Steps::prefetch_arrays(attention, before, parameters.bias.serves<Config>());
      reader.find(before);
      shared.pipeline.producer_acquire(step);
      reader.load(shared.values.tile(step % kStages), parameters.value, attention.value,
                  shared.pipeline, step);
    }
  }

  JAXFLASH_DEVICE static void load_bias(const ForwardParameters& parameters, Shared& shared) {
    if constexpr (Config::kStagesBias) {
      if (!parameters.bias.serves<Config>()) return;
      for (unsigned step = 0; !(shared.steps.wait(step) & Step::kStop); ++step) {
#pragma unroll 1
        for (int group = 0; group < Kernel::kGroups; ++group) {
          const TileCoord coord = shared.steps.coord_of(step, group * kGroupWarps);
          auto& pipeline = shared.bias_pipelines[group];
          pipeline.producer_acquire(step);
          fence_proxy();  // after the lanes' own reads of the last tile
          pipeline.producer_commit(
              step, Kernel::Bias::bytes_of(parameters.bias), [&](uint64_t* barrier) {
                shared.bias.load(parameters.bias, parameters.call.attention.score.bias, coord,
                                 group, step, barrier);
              });
        }
      }
    }
  }
};

template <class Config>
__global__ void __launch_bounds__(WarpRoles<Forward<Config>::kGroups>::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParameters parameters,
                   const Dependency dependency) {
  using Kernel = Forward<Config>;
  using Producers = ForwardProducers<Config>;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  shared.values.template initialize<WarpRoles<Kernel::kGroups>::kThreads>();
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    for (auto& pipeline : shared.query_pipelines) pipeline.initialize(kGroupWarps);
    shared.key_pipeline.initialize(Kernel::kWarps);
    shared.pipeline.initialize(Kernel::kWarps, 2);
    if constexpr (Config::kStagesBias) {
      for (auto& pipeline : shared.bias_pipelines) pipeline.initialize(kGroupWarps);
    }
  }
  WarpRoles<Kernel::kGroups, Config::kReadsArrays || Config::kDefersOutput>::run(
      dependency, [&] { Producers::schedule(parameters, shared); },
      [&] { Producers::load_keys(parameters, shared); },
      [&](int index) {
        if (index == 0) Producers::load_values(parameters, shared);
        if (index == 1) Producers::load_bias(parameters, shared);
      },
      [&](int warp) JAXFLASH_INLINED { ForwardConsumer<Config>(parameters, shared, warp).run(); });
}

}  // namespace jaxflash::cuda::sm90
