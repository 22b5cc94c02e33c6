// What the warps of Hopper's kernels for large heads share.
//
// A result of 64 rows by 512 columns fills the registers of two warpgroups. So a block has three:
//
//   the scoring group    weights = f(rows columns^T), which it posts through shared memory
//   two summing groups   result += weights summands, each for half of the result's columns
//
//                rows   columns   summands   weights
//   output       q      k         v          p
//   dv           k      q         do         p^T
//   dk           k      q         q          ds^T
//   dq           q      k         k          ds
//
// There is room for only two tiles of 64 tokens. Each is therefore a pipeline of chunks of its
// width, which are replaced one by one.
#pragma once

#include "cuda/kernels/common/head_dims.h"
#include "cuda/kernels/sm90/column_statistics.cuh"
#include "cuda/kernels/sm90/shared_tile.cuh"

namespace jaxflash::cuda::sm90::large {

inline constexpr int kTokens = kGroupRows;  // on either side of a tile
inline constexpr int kChunkWidth = 128;
inline constexpr int kChunks = kLargestValue / kChunkWidth;
inline constexpr int kSummingGroups = 2;
inline constexpr int kLoaderLead = 4;

using Roles = WarpRoles<1 + kSummingGroups>;
using Chunk = SharedTile<kTokens, kChunkWidth>;
using Panel = SharedTile<kTokens, kLargestHead - kLargestValue>;
using Scores = Fragment<kTokens>;

// Heads of 576 end with a "tail", which no summand has.
template <int kWidth>
struct ChunkedTile {
  static constexpr bool kHasTail = kWidth > kLargestValue;
  static constexpr int kParts = kChunks + kHasTail;

  Panel panels[kWidth / Panel::kPanelWidth];

  JAXFLASH_DEVICE Chunk& chunk(int index) { return reinterpret_cast<Chunk*>(panels)[index]; }

  // Calls `visit(chunk or tail, index)`, unrolled.
  JAXFLASH_DEVICE void each_part(auto visit) {
#pragma unroll
    for (int index = 0; index < kChunks; ++index) visit(chunk(index), index);
    if constexpr (kHasTail) visit(panels[2 * kChunks], kChunks);
  }
};

// Where a thread's two rows of a result go, if anywhere.
struct alignas(16) RowTargets {
  void* rows[2] = {};
  int8_t* remainders[2] = {};
  float factors[2] = {};
  int width = 0;
};

// When the summing groups add a step's weights. Products that wait until the next dot products are
// nearly done keep the tensor cores busy during the next softmax, but hold their tile for longer.
enum class Pace { kAtOnce, kHalfLate, kLate };

// Where the summing groups wait, with `Pace::kHalfLate`.
struct HalfwayBarrier {
  static constexpr int kThreads = (1 + kSummingGroups) * kGroupThreads;

  JAXFLASH_DEVICE static void arrive() { arrive_at(1, kThreads); }
  JAXFLASH_DEVICE static void wait() { synchronize_at(1, kThreads); }
};

// What a quad of the scoring group tells the same quad of each summing group.
struct alignas(16) Notice {
  enum Kind : int {
    kWeights,
    kHalfLateWeights,
    kResult,
    kPartialResult,  // in float32
    kStop
  };

  Kind kind;
  float corrections[2] = {1, 1};  // of the sums so far, before these weights are added
};

inline constexpr int kGroupQuads = kGroupThreads / 4;

// The barriers and notices, which come first in shared memory.
template <int kTiles>
struct Signals {
  Notice notices[kGroupQuads];
  Pipeline<1> notice_pipeline;                 // which also guards the weights
  Pipeline<1> row_pipeline;                    // one use an item
  Pipeline<1> pipelines[kTiles][kChunks + 1];  // of each part of a tile

  JAXFLASH_DEVICE void initialize() {
    notice_pipeline.initialize(kSummingGroups * kGroupWarps, kGroupWarps);
    row_pipeline.initialize(kGroupWarps);
    for (auto& parts : pipelines) {
      for (auto& pipeline : parts) pipeline.initialize(kGroupWarps);
    }
  }
};

template <int kWidth, int kTiles>
struct Tiles {
  ChunkedTile<kWidth> rows;
  ChunkedTile<kWidth> tiles[kTiles];
  union {
    Panel weights;
    RowTargets targets[kGroupQuads];
  };
};

// A tile, and which use of its pipelines a step makes.
struct TileUse {
  unsigned tile;
  unsigned use;
};

// Summands that are the columns themselves are loaded once, and the tiles then take turns.
// Otherwise the first has the columns, and the second the summands.
template <int kTiles>
struct TileUses {
  bool sums_columns;

  JAXFLASH_DEVICE TileUse of_columns(unsigned step) const {
    return kTiles > 1 && sums_columns ? TileUse{step % 2, step / 2} : TileUse{0, step};
  }
  JAXFLASH_DEVICE TileUse of_summands(unsigned step) const {
    return sums_columns ? of_columns(step) : TileUse{1, step};
  }
};

}  // namespace jaxflash::cuda::sm90::large
