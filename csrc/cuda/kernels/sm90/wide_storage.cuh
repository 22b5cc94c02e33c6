// What the warps of Hopper's backward kernel for wide heads share.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/tile/logits.cuh"

#ifndef X_DQ
#define X_DQ 0
#endif

namespace jaxflash::cuda::sm90 {

struct WideParameters {
  TensorMap key;
  TensorMap value;
  TensorMap query;
  TensorMap cotangent;
  BackwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
  const float* delta;
};

// A warpgroup's fragments in shared memory, as its threads hold them.
template <int kColumns>
struct SharedFragments {
  static constexpr int kPieces = kColumns / 8;

  float4 pieces[kGroupWarps][kPieces][kWarpSize];

  JAXFLASH_DEVICE void store(const Fragment<kColumns>& fragment, int warp) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const float* four = fragment.registers + 4 * piece;
      pieces[warp][piece][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
  }
};

// Where a warp's patch of the query's gradient goes.
struct alignas(16) DqTarget {
  float4* start;
  int pieces;  // negative once the block has no more work
};

template <class ElementType, int kHeadSize>
struct Wide {
  using Element = ElementType;
#ifdef X_KEYS
  static constexpr int kKeys = X_KEYS;
#else
  static constexpr int kKeys = kHeadSize == 256 ? 80 : 96;
#endif
  static constexpr int kQueries = kGroupRows;
  static constexpr int kGroups = 2;

  using KeyTile = SharedTile<kKeys, kHeadSize>;
  using QueryTile = SharedTile<kQueries, kHeadSize>;
  using PairTile = SharedTile<kKeys, kQueries>;
  using Steps = TileScheduler<Side::kKeys, kKeys, kQueries, kWarpRows, false, false, 3>;
  static constexpr int kPanels = KeyTile::kPanels;
  static constexpr int kDqBuffers = X_DQ == 0 || X_DQ == 4 ? 0 : kHeadSize == 256 ? 1 : 2;
  static constexpr bool kResidual = kHeadSize == 256 && kDqBuffers;

  struct Shared {
    Steps steps;
    Pipeline<1> key_pipeline;    // one use an item
    Pipeline<1> value_pipeline;  // likewise
    Pipeline<2> query_pipeline;  // one use a step, as have the next three
    Pipeline<1> cotangent_pipeline;
    Pipeline<1> weight_pipeline;
    Pipeline<1> gradient_pipeline;
    Pipeline<1> dq_pipelines[kGroups];  // one use a patch
    DqTarget dq_targets[kGroups][kGroupWarps];
    KeyTile keys;
    KeyTile values;
    QueryTile queries[2];
    QueryTile cotangents;
    PairTile weights;
    PairTile score_gradients;
    SharedFragments<kResidual ? kKeys / 2 : kKeys> exact_weights;
    SharedFragments<kDqBuffers ? kGroupRows : 8> dq[larger(kDqBuffers, 1)];
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace jaxflash::cuda::sm90
