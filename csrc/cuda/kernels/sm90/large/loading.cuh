// The producer warps of the kernels whose columns are keys, and whose summands are values.
#pragma once

#include "cuda/kernels/sm90/key_reader.cuh"
#include "cuda/kernels/sm90/large/storage.cuh"

namespace jaxflash::cuda::sm90::large {

template <class Shared>
class KeyLoaders {
 public:
  JAXFLASH_DEVICE KeyLoaders(const Attention& attention, const Plan& plan, Shared& shared)
      : attention_(attention), plan_(plan), reader_(attention, plan), shared_(shared) {}

  // The loader's warp. Calls `begin(step)` once an item's first keys are on their way.
  JAXFLASH_DEVICE void load_keys(const TensorMap& keys, auto begin) {
    shared_.steps.follow([&](unsigned step, const Step& next) {
      reader_.find(next);
      load_chunks(uses().of_columns(step), 0, keys, attention_.key);
      if (next.flags & Step::kFirst) begin(next);
    });
  }

  // The other two producer warps. A warp's own latency limits its loads, so the first takes the
  // values or half of a latent cache's chunks, and the second the tail. If `is_paired` with a
  // neighbour that reads the same keys, the block also brings half of the next ones into L2.
  JAXFLASH_DEVICE void assist(const TensorMap& keys, const TensorMap& values, int index,
                              bool is_paired) {
    using Tile = std::decay_t<decltype(shared_.tiles.rows)>;
    if (index == 1 && !Tile::kHasTail) return;
    for (unsigned step = 0;; ++step) {
      const int flags = shared_.steps.wait(step);
      if (flags & Step::kStop) return;
      reader_.find({shared_.steps.coord_of(step), flags});
      if (index == 0) {
        load_chunks(uses().of_summands(step), attention_.is_latent(), values, attention_.value);
      } else if constexpr (Tile::kHasTail) {
        const auto [tile, use] = uses().of_columns(step);
        load(shared_.tiles.tiles[tile].panels[2 * kChunks], tile, kChunks, use, keys,
             attention_.key);
        if (is_paired && !(shared_.steps.wait(step + 1) & Step::kStop))
          prefetch_half(shared_.steps.coord_of(step + 1));
      }
    }
  }

 private:
  JAXFLASH_DEVICE void prefetch_half(const TileCoord& coord) const {
    const TokenArray& keys = attention_.key;
    const int key = coord.column + blockIdx.x % 2 * kWarpSize + lane_index();
    const int64_t token = key < attention_.mask.keys.length(coord.b)
                              ? plan_.token_of(attention_.mask, coord.b, key)
                              : -1;
    const auto* row = keys.at<uint16_t>(0, 0, attention_.shape.key_head_of(coord.head)) +
                      token * keys.token_stride();
#pragma unroll
    for (int column = 0; column < kLargestHead; column += Panel::kPanelWidth) {
      if (token >= 0 && column < keys.width) prefetch_line(row + column);
    }
    __syncwarp();
  }

  JAXFLASH_DEVICE TileUses<Shared::kTiles> uses() const { return {attention_.is_latent()}; }

  JAXFLASH_DEVICE void load_chunks(TileUse at, int first, const TensorMap& map,
                                   const TokenArray& array) {
#pragma unroll 1
    for (int index = first; index < kChunks; index += 1 + attention_.is_latent())
      load(shared_.tiles.tiles[at.tile].chunk(index), at.tile, index, at.use, map, array);
  }

  JAXFLASH_DEVICE void load(auto& part, unsigned tile, int index, unsigned use,
                            const TensorMap& map, const TokenArray& array) {
    auto& pipeline = shared_.signals.pipelines[tile][index];
    pipeline.producer_acquire(use);
    reader_.load(part, map, array, pipeline, use, index * kChunkWidth);
  }

  const Attention& attention_;
  const Plan& plan_;
  KeyReader<kTokens> reader_;
  Shared& shared_;
};

}  // namespace jaxflash::cuda::sm90::large
