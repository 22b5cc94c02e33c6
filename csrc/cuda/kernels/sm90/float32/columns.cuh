// How tiles of columns reach the consumers: TMA loads them in float32, and a warpgroup splits them.
#pragma once

#include "cuda/kernels/sm90/float32/pieces.cuh"
#include "cuda/kernels/sm90/shared_tile.cuh"

namespace jaxflash::cuda::sm90::float32 {

// A step's two tiles.
enum Operand : int {
  kHeads,   // keys, or queries
  kValues,  // values, or the output's cotangents
  kOperands
};

// Lives in shared memory. Each pipeline has one use a step. With `kIsLean`, both stages of
// `kValues` are one buffer.
template <int kWidth, bool kIsLean = false>
class Columns {
 public:
  static constexpr int kStages = 2;
  static constexpr int kCount = 4096 / kWidth;  // in a tile: two stages of more would not fit

  // TMA takes a float32 for two 16-bit elements.
  using WholeTile = SharedTile<kCount, 2 * kWidth>;
  using Pieces = SharedTile<kCount, kWidth>[kRanks];

  // `helper_warps` further producers commit each tile of `kHeads`.
  JAXFLASH_DEVICE void initialize(int consumer_warps, int helper_warps) {
    for (int operand = 0; operand < kOperands; ++operand) {
      whole_pipelines_[operand].initialize(kGroupWarps);
      pipelines_[operand].initialize(consumer_warps,
                                     kGroupWarps + (operand == kHeads ? helper_warps : 0));
    }
  }

  // The loader's warp.
  JAXFLASH_DEVICE void load(int operand, unsigned step, const TensorMap& map,
                            const TileSource& source) {
    whole_pipelines_[operand].producer_acquire(step);
    whole_pipelines_[operand].producer_commit(step, WholeTile::kBytes, [&](uint64_t* barrier) {
      whole_[operand].load(map, source, barrier);
    });
  }

  // The splitters' warpgroup. A thread takes one row of one panel, and its neighbours the next
  // rows, which the swizzle puts in other banks.
  JAXFLASH_DEVICE void split_tile(int operand, unsigned step) {
    constexpr int kVectors = WholeTile::kRowBytes / sizeof(float4);
    static_assert(kCount * WholeTile::kPanels == kGroupThreads);
    const unsigned row = threadIdx.x % kCount;
    const unsigned panel = threadIdx.x % kGroupThreads / kCount;
    const auto offset = [&](unsigned vector) {
      return row * WholeTile::kRowBytes + (vector ^ WholeTile::line_of(row)) * sizeof(float4);
    };

    whole_pipelines_[operand].consumer_wait(step);
    float4 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      vectors[i] = *reinterpret_cast<const float4*>(whole_[operand].panels[panel] + offset(i));
    }
    pipelines_[operand].producer_acquire(step);
    if (is_single(operand)) pipelines_[operand].producer_acquire(step + 1);
    Pieces& pieces = pieces_of(operand, step);
#pragma unroll
    for (int i = 0; i < kVectors; i += 2) {
      uint32_t words[4][kRanks];
      split(vectors[i].x, vectors[i].y, words[0]);
      split(vectors[i].z, vectors[i].w, words[1]);
      split(vectors[i + 1].x, vectors[i + 1].y, words[2]);
      split(vectors[i + 1].z, vectors[i + 1].w, words[3]);
      const unsigned target = offset((panel % 2 * kVectors + i) / 2);
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) {
        *reinterpret_cast<uint4*>(pieces[rank].panels[panel / 2] + target) = {
            words[0][rank], words[1][rank], words[2][rank], words[3][rank]};
      }
    }
    fence_proxy();
    pipelines_[operand].producer_commit(step);
    whole_pipelines_[operand].consumer_release(step);
  }

  // A helper's warp. `write(stage)` fills a buffer of its own.
  template <class Write>
  JAXFLASH_DEVICE void accompany_heads(unsigned step, Write write) {
    pipelines_[kHeads].producer_acquire(step);
    write(step % kStages);
    pipelines_[kHeads].producer_commit(step);
  }

  // The consumers' warps call these two.
  JAXFLASH_DEVICE const Pieces& wait(Operand operand, unsigned step) {
    pipelines_[operand].consumer_wait(step);
    __syncwarp();
    return pieces_of(operand, step);
  }
  JAXFLASH_DEVICE void release(Operand operand, unsigned step) {
    pipelines_[operand].consumer_release(step);
  }

 private:
  JAXFLASH_DEVICE static bool is_single(int operand) { return kIsLean && operand == kValues; }

  JAXFLASH_DEVICE Pieces& pieces_of(int operand, unsigned step) {
    return pieces_[operand * kStages + (is_single(operand) ? 0 : step % kStages)];
  }

  WholeTile whole_[kOperands];
  Pieces pieces_[kOperands * kStages - kIsLean];
  Pipeline<1> whole_pipelines_[kOperands];
  Pipeline<kStages> pipelines_[kOperands];
};

}  // namespace jaxflash::cuda::sm90::float32
