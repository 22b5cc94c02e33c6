// The warps of one worker that have each taken a part of its keys.
//
// They merge their results in shared memory, which is much quicker than the combine kernel.
#pragma once

#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/decode/parameters.h"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda::decode {

// A thread's two rows, over some keys. Their weighted sums are `sums` times `gains`.
template <int kWidth>
struct RowResults {
  Fragment<kWidth>& sums;
  RowTotals<float> totals[2];
  float gains[2];
};

// One warp's, in shared memory.
template <int kWidth>
struct StoredResults {
  float4 sums[kWidth / 8][kWarpSize];
  RowTotals<float> totals[2][kWarpSize];
  float2 gains[kWarpSize];

  JAXFLASH_DEVICE void store(const RowResults<kWidth>& results) {
    const int lane = lane_index();
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float* const x = results.sums.registers + 4 * i;
      sums[i][lane] = {x[0], x[1], x[2], x[3]};
    }
    totals[0][lane] = results.totals[0];
    totals[1][lane] = results.totals[1];
    gains[lane] = {results.gains[0], results.gains[1]};
  }

  // `factors` bring this part to the shifts of `results`, whose gains must be 1.
  JAXFLASH_DEVICE void add_to(RowResults<kWidth>& results, const float (&factors)[2]) const {
    const int lane = lane_index();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowTotals<float>& total = results.totals[half];
      total.weights += totals[half][lane].weights * factors[half];
      total.max_logit = fmaxf(total.max_logit, totals[half][lane].max_logit);
    }
    const float2 by{factors[0] * gains[lane].x, factors[1] * gains[lane].y};
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 part = sums[i][lane];
      float* const x = results.sums.registers + 4 * i;
      x[0] += part.x * by.x, x[1] += part.y * by.x, x[2] += part.z * by.y, x[3] += part.w * by.y;
    }
  }
};

// Gives whether this warp has the worker's results. `rooms` has shared memory for each of the
// block's warps, which nothing else is using.
template <int kWidth, class Room>
JAXFLASH_DEVICE bool merge_splits(const Parameters& parameters, RowResults<kWidth>& results,
                                  Room* rooms) {
  static_assert(sizeof(StoredResults<kWidth>) <= sizeof(Room));
  const int splits = parameters.splits();
  if (splits == 1) return true;
  const int warp = warp_index();
  const auto stored = [&](int split) -> auto& {
    return reinterpret_cast<StoredResults<kWidth>&>(rooms[warp + split]);
  };
  const auto synchronize = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + (warp >> parameters.split_shift)),
                 "r"(splits * kWarpSize)
                 : "memory");
  };
  const bool is_first = (warp & (splits - 1)) == 0;
  __syncwarp();  // Every lane has left the room.
  if (!is_first) stored(0).store(results);
  synchronize();
  if (is_first) {
    float tops[] = {results.totals[0].shift, results.totals[1].shift};
    const auto shift_of = [&](int split, int half) {
      return stored(split).totals[half][lane_index()].shift;
    };
#pragma unroll 1
    for (int split = 1; split < splits; ++split) {
      tops[0] = fmaxf(tops[0], shift_of(split, 0));
      tops[1] = fmaxf(tops[1], shift_of(split, 1));
    }
    const auto factor_for = [&](float shift, int half) {
      return shift == tops[half] ? 1.0f : FastMath::exp(shift - tops[half]);
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      RowTotals<float>& total = results.totals[half];
      const float factor = factor_for(total.shift, half);
      total = {tops[half], total.weights * factor, total.max_logit};
      results.gains[half] *= factor;
    }
    results.sums.each([&](float& x, int half, int) { x *= results.gains[half]; });
    results.gains[0] = results.gains[1] = 1;
#pragma unroll 1
    for (int split = 1; split < splits; ++split) {
      stored(split).add_to(results,
                           {factor_for(shift_of(split, 0), 0), factor_for(shift_of(split, 1), 1)});
    }
  }
  synchronize();  // The rooms are free again.
  return is_first;
}

}  // namespace jaxflash::cuda::decode
