// The block of Hopper's float32 kernels: its warps' roles, and what every pass's producers do.
#pragma once

#include "cuda/kernels/sm90/float32/columns.cuh"
#include "cuda/kernels/sm90/float32/rows.cuh"
#include "cuda/kernels/sm90/float32/scores.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"

namespace jaxflash::cuda::sm90::float32 {

template <class Call>
struct Parameters {
  TensorMap columns[kOperands];
  Call call;
  Scalars scalars;
  Plan plan;
  const float* delta;  // in the backward pass
  Schedule schedule;
};

// What a pass derives from. `kWidth` is the head size and the value size.
template <Side kSideValue, int kWidth, int kGroupsValue, bool kGeneral>
struct Block {
  static constexpr Side kSide = kSideValue;
  static constexpr int kGroups = kGroupsValue;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kColumns = Columns<kWidth>::kCount;
  static constexpr int kHelpers = 0;  // warps that call `help`

  // Warpgroup 0 holds the tile scheduler, the loader and the helpers, and 1 the splitters.
  static constexpr int kThreads = (2 + kGroups) * kGroupThreads;
  static constexpr int kProducerRegisters = kGroups == 2 ? 24 : 40;
  static constexpr int kSplitterRegisters = 56;
  static constexpr int kConsumerRegisters = kGroups == 2 ? 216 : 248;

  using WholeTile = typename Columns<kWidth>::WholeTile;
  using Scores = Fragment<kColumns>;
  using Rules = StepRules<kSide, kColumns, kGeneral>;
  // The loader is one step further ahead than the stages allow the splitters to be.
  using Steps = TileScheduler<kSide, kRows, kColumns, kWarpRows, kGeneral, false,
                              Columns<kWidth>::kStages + 3>;

  // Which head of the queries' or of the keys' arrays a tile reads.
  JAXFLASH_DEVICE static int head_of(Side side, const Shape& shape, const TileCoord& coord) {
    return side == Side::kQueries ? coord.head : shape.key_head_of(coord.head);
  }

  JAXFLASH_DEVICE static Fragment<kWidth> read_own(const Attention& attention,
                                                   const TokenArray& array,
                                                   const TileCoord& coord) {
    return read_rows<kWidth>(array, coord.b, head_of(kSide, attention.shape, coord), coord.row,
                             attention.mask.tokens<kSide>().length(coord.b));
  }

  JAXFLASH_DEVICE static void prefetch_own(const Attention& attention, const TokenArray& array,
                                           const TileCoord& coord) {
    prefetch_rows(array, coord.b, head_of(kSide, attention.shape, coord), coord.row, kRows);
  }
};

template <class Pass>
JAXFLASH_DEVICE void load_columns(const Parameters<typename Pass::Call>& parameters,
                                  typename Pass::Shared& shared) {
  constexpr Side kOther = opposite(Pass::kSide);
  const Attention& attention = parameters.call.attention;
  shared.steps.follow([&](unsigned step, const Step& next) {
    const TileCoord& coord = next.coord;
    Pass::Steps::prefetch_arrays(attention, next);
    const TileSource source{SequenceOrigin::of(attention.mask.tokens<kOther>(), coord.b),
                            Pass::head_of(kOther, attention.shape, coord), coord.column};
    shared.columns.load(kHeads, step, parameters.columns[kHeads], source);
    shared.columns.load(kValues, step, parameters.columns[kValues], source);
  });
}

template <class Pass>
__global__ void __launch_bounds__(Pass::kThreads, 1)
    pass_kernel(const __grid_constant__ Parameters<typename Pass::Call> parameters,
                const Dependency dependency) {
  static_assert(sizeof(typename Pass::Shared) <= kSharedBytes);
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.columns.initialize(Pass::kGroups * kGroupWarps, Pass::kHelpers);
  }
  fence_proxy();
  __syncthreads();
  if (!await_previous_kernel(dependency)) return;

  const int warp = warp_index();
  if (warp < kGroupWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Pass::kProducerRegisters));
    if (warp == 0) {
      shared.steps.run(parameters.call.attention.mask, parameters.plan, parameters.schedule,
                       [&](const TileCoord& coord) { Pass::prefetch(parameters.call, coord); });
    }
    if (warp == 1) load_columns<Pass>(parameters, shared);
    if constexpr (Pass::kHelpers > 0) {
      if (warp == 2) Pass::help(parameters, shared);
    }
  } else if (warp < 2 * kGroupWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Pass::kSplitterRegisters));
    for (unsigned step = 0; !(shared.steps.wait(step) & Step::kStop); ++step) {
#pragma unroll 1
      for (int operand = 0; operand < kOperands; ++operand) {
        shared.columns.split_tile(operand, step);
      }
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Pass::kConsumerRegisters));
    const int consumer = warp - 2 * kGroupWarps;
    const PingPongBarrier<Pass::kGroups> turn(consumer / kGroupWarps, Pass::kGroups > 1);
    for (unsigned step = 0; !(shared.steps.wait(step) & Step::kStop);) {
      Pass::consume_item(parameters, shared, turn, consumer, step);
      __syncwarp();
    }
  }
}

}  // namespace jaxflash::cuda::sm90::float32
