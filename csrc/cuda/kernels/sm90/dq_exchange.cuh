// How two warpgroups that own keys add a step's ds^T k to the query accumulator.
//
// Each puts its keys' ds in shared memory. A step later it computes a patch of 64 queries by 64 or
// 96 columns from both groups' ds, and leaves that in its epilogue buffers. A dQ store warp for
// each group makes the proxy fences and the copies, whose latency the consumers could not hide.
#pragma once

#include "cuda/kernels/sm90/dq_turns.cuh"
#include "cuda/kernels/sm90/epilogue.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/dq_accumulator.cuh"
#include "cuda/kernels/tile/item_tiles.cuh"

namespace jaxflash::cuda::sm90 {

// Lives in shared memory. A group hands over once a step, and once more at the end of an item: so
// step `s` of item `i` makes use number `s + i` of its pipeline.
template <class Element, int kQueries, int kHeadSize>
class DqExchange {
  static constexpr int kKeys = 2 * kGroupRows;
  static constexpr int kPatchWidth = larger(kHeadSize / 2, 64);
  static constexpr bool kSplitsQueries = kQueries == 2 * kGroupRows;
  // The warps of a group that hold queries. The others' rows come from memory that nothing writes.
  static constexpr int kRuns = smaller(kQueries / kWarpRows, kGroupWarps);
  static_assert(kSplitsQueries ? kHeadSize == kPatchWidth : kQueries <= kGroupRows);
  using Pieces = float4[kPatchWidth / 8][kWarpSize];

 public:
  using Keys = SharedTile<kKeys, kHeadSize, panel_width(kHeadSize | kPatchWidth)>;
  using Patch = Fragment<kPatchWidth>;
  using Tiles = SharedTile<kKeys, round_up(kQueries, kGroupRows)>[2];  // of even and odd steps' ds
  static constexpr int kEpilogueBytes = sizeof(Pieces);

  JAXFLASH_DEVICE void initialize() {
    for (auto& pipeline : handovers_) pipeline.initialize(1, kGroupWarps);
    ready_.initialize(1, 2);
  }

  // Once this has been called for a step, the other tile is free: both groups had finished with it
  // when they handed that step over.
  JAXFLASH_DEVICE void await_step(unsigned step) { ready_.consumer_wait(step); }

  // Follows `await_step`.
  JAXFLASH_DEVICE static void start_patch(Patch& patch, const Tiles& tiles, const Keys& keys,
                                          int group, unsigned step) {
    start_transposed_sum<Element>(patch, tiles[step % 2], kSplitsQueries ? group : 0, keys,
                                  first_column(group) / Keys::kPanelWidth);
  }

  // Waits until the group's epilogue buffers are free of all uses before this one.
  JAXFLASH_DEVICE void acquire(int group, unsigned use) { handovers_[group].producer_acquire(use); }

  template <class Epilogue>
  JAXFLASH_DEVICE static void put(const Patch& patch, Epilogue* epilogues, int warp) {
    if (kRuns < kGroupWarps && warp % kGroupWarps >= kRuns) return;
    Pieces& pieces = epilogues[warp].template as<Pieces>();
#pragma unroll
    for (int piece = 0; piece < kPatchWidth / 8; ++piece) {
      const float* four = patch.registers + 4 * piece;
      pieces[piece][lane_index()] = {four[0], four[1], four[2], four[3]};
    }
  }

  JAXFLASH_DEVICE void hand_over(int group, unsigned use) {
    handovers_[group].producer_commit(use);
  }

  // A group's dQ store warp.
  template <class Steps, class Epilogue>
  JAXFLASH_DEVICE void store(const BackwardCall& call, auto turns, Steps& steps,
                             Epilogue* epilogues, int group) {
    // Narrow heads' patches overlap, and each group adds its own half of the columns.
    constexpr int kShare = kSplitsQueries ? kHeadSize / 8 : kHeadSize / 16;
    const int begin = kSplitsQueries ? 0 : group * kShare;
    const int count = smaller(call.attention.shape.head_size / 8 - begin, kShare);
    const int warp = group * kGroupWarps + lane_index();  // whose buffer this lane empties
    for (unsigned step = 0, use = 0;; ++step) {
      const int flags = steps.wait(step);
      if (flags & Step::kStop) return;
      const TileCoord coord = steps.coord_of(step);
      if (flags & Step::kFirst) {
        take_over(group, use, true, step);
        handovers_[group].consumer_release(use++);
      }
      float4* run = nullptr;
      if (lane_index() < kRuns && count > 0) {
        const int query = coord.column + (kSplitsQueries ? warp : lane_index()) * kWarpRows;
        run = accumulator_run(call, coord.b, coord.head, query);
      }
      turns.begin({coord, flags});
      take_over(group, use, !(flags & Step::kLast), step + 1);
      turns.wait();
      if (run) {
        const Pieces& pieces = epilogues[warp].template as<Pieces>();
        float* const target = &run[begin * kWarpSize].x;
        const float* const source = &pieces[begin - first_column(group) / 8][0].x;
        const uint32_t bytes = count * sizeof(pieces[0]);
        turns.stores() ? start_storing(target, source, bytes) : start_adding(target, source, bytes);
      }
      commit_stores();
      __syncwarp();
      turns.look();
      Epilogue::drain();
      handovers_[group].consumer_release(use++);
      turns.pass(flags & Step::kLast);
    }
  }

 private:
  JAXFLASH_DEVICE static int first_column(int group) { return group * (kHeadSize - kPatchWidth); }

  // Waits for a hand-over, which may bring the group's ds of `step` besides an earlier patch.
  JAXFLASH_DEVICE void take_over(int group, unsigned use, bool brings_step, unsigned step) {
    handovers_[group].consumer_wait(use);
    fence_proxy();
    if (brings_step) ready_.producer_commit(step);
  }

  Pipeline<1> handovers_[2];
  Pipeline<1> ready_;  // one use a step: both groups' ds is there for the tensor cores
};

}  // namespace jaxflash::cuda::sm90
