// The producer warps of the kernels whose columns are keys, and whose summands are values.
#pragma once

#include "cuda/kernels/sm90/key_reader.cuh"
#include "cuda/kernels/sm90/large/storage.cuh"

namespace jaxflash::cuda::sm90::large {

template <class Shared>
class KeyLoaders {
 public:
  JAXFLASH_DEVICE KeyLoaders(const Attention& attention, const Plan& plan, Shared& shared)
      : attention_(attention), reader_(attention, plan), shared_(shared) {}

  // Calls `begin(step)` once an item's first keys are on their way.
  JAXFLASH_DEVICE void load_keys(const TensorMap& map, auto begin) {
    const TileUses<Shared::kTiles> uses{attention_.is_latent()};
    shared_.steps.follow([&](unsigned step, const Step& next) {
      const auto [tile, use] = uses.of_columns(step);
#ifdef X_PREFETCH
      if (step == 0) reader_.find(next);
#else
      reader_.find(next);
#endif
      auto& keys = shared_.tiles.tiles[tile];
      load_chunks(tile, use, map, attention_.key);
      if constexpr (std::decay_t<decltype(keys)>::kHasTail)
        load(keys.panels[2 * kChunks], tile, kChunks, use, map, attention_.key);
      if (next.flags & Step::kFirst) begin(next);
#ifdef X_PREFETCH
      const int flags = shared_.steps.wait(step + 1);
      if (flags & Step::kStop) return;
      reader_.find({shared_.steps.coord_of(step + 1), flags});
      reader_.template prefetch<SharedTile<64, sizeof(keys) / 128>>(map);
#endif
    });
  }

  JAXFLASH_DEVICE void load_values(const TensorMap& map) {
    if (attention_.is_latent()) return;
    for (unsigned step = 0;; ++step) {
      const int flags = shared_.steps.wait(step);
      if (flags & Step::kStop) return;
      reader_.find({shared_.steps.coord_of(step), flags});
      load_chunks(1, step, map, attention_.value);
    }
  }

 private:
  JAXFLASH_DEVICE void load_chunks(unsigned tile, unsigned use, const TensorMap& map,
                                   const TokenArray& array) {
#pragma unroll 1
    for (int index = 0; index < kChunks; ++index)
      load(shared_.tiles.tiles[tile].chunk(index), tile, index, use, map, array);
  }

  JAXFLASH_DEVICE void load(auto& part, unsigned tile, int index, unsigned use, const TensorMap& map,
                            const TokenArray& array) {
    auto& pipeline = shared_.signals.pipelines[tile][index];
    pipeline.producer_acquire(use);
    reader_.load(part, map, array, pipeline, use, index * kChunkWidth);
  }

  const Attention& attention_;
  KeyReader<kTokens> reader_;
  Shared& shared_;
};

}  // namespace jaxflash::cuda::sm90::large
