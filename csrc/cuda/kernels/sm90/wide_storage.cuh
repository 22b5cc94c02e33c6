// What the warps of Hopper's backward kernel for wide heads share.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/tile/logits.cuh"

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

template <class ElementType, int kHeadSize>
struct Wide {
  using Element = ElementType;
  static constexpr int kKeys = kHeadSize == 256 ? 80 : 96;
  static constexpr int kQueries = kGroupRows;
  static constexpr int kGroups = 2;

  using KeyTile = SharedTile<kKeys, kHeadSize>;
  using QueryTile = SharedTile<kQueries, kHeadSize>;
  using PairTile = SharedTile<kKeys, kQueries>;
  using Steps = TileScheduler<Side::kKeys, kKeys, kQueries, kWarpRows, false, false, 3>;
  static constexpr int kPanels = KeyTile::kPanels;

  struct Shared {
    Steps steps;
    Pipeline<1> key_pipeline;    // one use an item
    Pipeline<1> value_pipeline;  // likewise
    Pipeline<2> query_pipeline;  // one use a step, as have the next three
    Pipeline<1> cotangent_pipeline;
    Pipeline<1> weight_pipeline;
    Pipeline<1> gradient_pipeline;
    KeyTile keys;
    KeyTile values;
    QueryTile queries[2];
    QueryTile cotangents;
    PairTile weights;
    PairTile score_gradients;
    SharedFragments<kKeys> exact_weights;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace jaxflash::cuda::sm90
