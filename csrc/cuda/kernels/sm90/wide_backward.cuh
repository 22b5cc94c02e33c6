// Hopper's backward kernel for heads of 192 and 256 with no options, and its producer warps.
#pragma once

#include "cuda/kernels/sm90/wide_consumer.cuh"

namespace jaxflash::cuda::sm90 {

template <class Kernel>
class WideProducers {
  using Shared = typename Kernel::Shared;

 public:
  JAXFLASH_DEVICE WideProducers(const WideParameters& parameters, Shared& shared)
      : parameters_(parameters), attention_(parameters.call.attention), shared_(shared) {}

  JAXFLASH_DEVICE void initialize() {
    shared_.steps.initialize();
    shared_.key_pipeline.initialize(2 * kGroupWarps);
    shared_.value_pipeline.initialize(kGroupWarps);
    shared_.query_pipeline.initialize(kGroupWarps);  // The keys' group is the last to read them.
    shared_.cotangent_pipeline.initialize(2 * kGroupWarps);
    shared_.weight_pipeline.initialize(2 * kGroupWarps, kGroupWarps);
    shared_.gradient_pipeline.initialize(2 * kGroupWarps, kGroupWarps);
  }

  JAXFLASH_DEVICE void schedule() {
    shared_.steps.run(attention_.mask, parameters_.plan, parameters_.schedule,
                      [&](const TileCoord& coord) {
                        if (!elected()) return;
                        Kernel::KeyTile::prefetch_to_l2(parameters_.key, keys_of(coord));
                        Kernel::KeyTile::prefetch_to_l2(parameters_.value, keys_of(coord));
                      });
  }

  JAXFLASH_DEVICE void load() {
    unsigned item = 0;
    shared_.steps.follow([&](unsigned step, const Step& next) {
      const TileCoord& coord = next.coord;
      const TileSource queries{SequenceOrigin::of(attention_.mask.queries, coord.b), coord.head,
                               coord.column};
      load(shared_.query_pipeline, step, shared_.queries[step % 2], parameters_.query, queries);
      // The cotangents' one buffer comes free only shortly before they are needed.
      if (elected()) Kernel::QueryTile::prefetch_to_l2(parameters_.cotangent, queries);
      __syncwarp();
      const bool is_first = next.flags & Step::kFirst;
      if (is_first)
        load(shared_.value_pipeline, item, shared_.values, parameters_.value, keys_of(coord));
      load(shared_.cotangent_pipeline, step, shared_.cotangents, parameters_.cotangent, queries);
      if (is_first)
        load(shared_.key_pipeline, item++, shared_.keys, parameters_.key, keys_of(coord));
    });
  }

 private:
  JAXFLASH_DEVICE TileSource keys_of(const TileCoord& coord) const {
    return {SequenceOrigin::of(attention_.mask.keys, coord.b),
            attention_.shape.key_head_of(coord.head), coord.row};
  }

  template <class Tile>
  JAXFLASH_DEVICE static void load(auto& pipeline, unsigned use, Tile& tile, const TensorMap& map,
                                   const TileSource& source) {
    pipeline.producer_acquire(use);
    pipeline.producer_commit(use, Tile::kBytes,
                             [&](uint64_t* barrier) { tile.load(map, source, barrier); });
  }

  const WideParameters& parameters_;
  const Attention& attention_;
  Shared& shared_;
};

template <class Kernel>
__global__ void __launch_bounds__(WarpRoles<Kernel::kGroups>::kThreads, 1)
    wide_backward_kernel(const __grid_constant__ WideParameters parameters,
                         const Dependency dependency) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Kernel::Shared*>(memory);
  WideProducers<Kernel> producers(parameters, shared);
  if (threadIdx.x == 0) producers.initialize();
  WarpRoles<Kernel::kGroups, true>::run(
      dependency, [&] { producers.schedule(); }, [&] { producers.load(); }, [](int) {},
      [&](int warp) JAXFLASH_INLINED {
        if (warp < kGroupWarps) {
          WideConsumer<Kernel, true>(parameters, shared, warp).run();
        } else {
          WideConsumer<Kernel, false>(parameters, shared, warp - kGroupWarps).run();
        }
      });
}

}  // namespace jaxflash::cuda::sm90
