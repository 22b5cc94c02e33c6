// The warps of one worker, each of which has taken a part of its keys.
//
// They merge their results in shared memory, which is much quicker than the combine kernel. Each
// then writes a part of the columns.
#pragma once

#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/decode/parameters.h"

namespace jaxflash::cuda::decode {

inline constexpr int kMostSplits = 4;

// What a warp has for its lanes' two rows. The weighted sums must still be multiplied by `gains`.
template <int kWidth>
struct SplitResults {
  float4 sums[kWidth / 8][kWarpSize];  // of two neighbouring columns, in each row
  RowTotals<float> totals[2][kWarpSize];
  float gains[2][kWarpSize];
};

// `rooms` has shared memory for each of the block's warps.
template <int kWidth, class Room>
class Splits {
  static_assert(sizeof(SplitResults<kWidth>) <= sizeof(Room));

 public:
  JAXFLASH_DEVICE Splits(const Parameters& parameters, Room* rooms)
      : count_(parameters.splits()),
        own_(warp_index() & (count_ - 1)),
        barrier_(1 + (warp_index() >> parameters.split_shift)),
        rooms_(rooms + warp_index() - own_) {}

  JAXFLASH_DEVICE bool is_first() const { return own_ == 0; }
  JAXFLASH_DEVICE SplitResults<kWidth>& own_results() const { return results_of(own_); }

  // Once all have left their results, and again before any reuses its room.
  JAXFLASH_DEVICE void synchronize() const { synchronize_at(barrier_, count_ * kWarpSize); }

  // Comes before `each_pair`, for both rows.
  JAXFLASH_DEVICE RowTotals<float> merge_totals(int half) {
    RowTotals<float> parts[kMostSplits];
    RowTotals<float> whole;
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      if (split < count_) parts[split] = results_of(split).totals[half][lane_index()];
      whole.shift = fmaxf(whole.shift, parts[split].shift);
      whole.max_logit = fmaxf(whole.max_logit, parts[split].max_logit);
    }
#pragma unroll
    for (int split = 0; split < kMostSplits; ++split) {
      const float shift = parts[split].shift;
      const float factor = shift == whole.shift ? 1.0f : FastMath::exp(shift - whole.shift);
      whole.weights += parts[split].weights * factor;
      factors_[split][half] =
          split < count_ ? factor * results_of(split).gains[half][lane_index()] : 0;
    }
    return whole;
  }

  // Calls `visit(pair, sums)` for this warp's share of the merged sums.
  JAXFLASH_DEVICE void each_pair(auto visit) const {
#pragma unroll 2
    for (int pair = own_; pair < kWidth / 8; pair += count_) {
      float4 sums{};
#pragma unroll
      for (int split = 0; split < kMostSplits; ++split) {
        const float4 part = split < count_ ? results_of(split).sums[pair][lane_index()] : float4{};
        const auto [first, second] = factors_[split];
        sums = {sums.x + part.x * first, sums.y + part.y * first, sums.z + part.z * second,
                sums.w + part.w * second};
      }
      visit(pair, sums);
    }
  }

 private:
  JAXFLASH_DEVICE SplitResults<kWidth>& results_of(int split) const {
    return reinterpret_cast<SplitResults<kWidth>&>(rooms_[split]);
  }

  const int count_;
  const int own_;
  const int barrier_;
  Room* const rooms_;
  float factors_[kMostSplits][2];
};

}  // namespace jaxflash::cuda::decode
