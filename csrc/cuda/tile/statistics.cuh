// What the backward pass knows about each query, and how it gets probabilities back from that.
#pragma once

#include "core/call.h"
#include "core/softmax.h"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/online_softmax.cuh"

namespace jaxflash::cuda {

// The statistics of `kCount` queries in each lane of a warp.
template <int kCount>
struct QueryStatistics {
  float offsets[kCount];  // `softmax_offset`, times log2(e) unless they are large
  float deltas[kCount];   // see BackwardCall

  // Reads queries `first + i * stride`.
  JAXFLASH_DEVICE void load(const BackwardCall& call, const float* delta, const Place& place,
                            int first, int stride) {
    const Shape& shape = call.attention.shape;
    const int64_t start = shape.row_offset(place.b, place.head, first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool inside = first + i * stride < shape.queries;
      offsets[i] = inside ? static_cast<const float*>(call.lse)[start + i * stride] : -INFINITY;
      deltas[i] = inside ? delta[start + i * stride] : 0.0f;
    }
  }

  // Follows `load`. Says whether any lane's offsets are large: see kLargestFusedExponent.
  JAXFLASH_DEVICE bool settle() {
    bool large = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      large |= offsets[i] != -INFINITY && fabsf(offsets[i]) > kLargestFusedExponent / kLog2E;
    }
    large = __any_sync(kAllLanes, large);
#pragma unroll
    for (int i = 0; i < kCount; ++i) offsets[i] = softmax_offset(offsets[i]) * (large ? 1 : kLog2E);
    return large;
  }
};

// For a fragment whose rows are queries, in registers.
struct RowStatistics : QueryStatistics<2> {
  JAXFLASH_DEVICE float offset(int half, int) const { return offsets[half]; }
  JAXFLASH_DEVICE float delta(int half, int) const { return deltas[half]; }
};

// For a fragment whose columns are queries, in shared memory. One load brings a lane four slots.
template <int kColumns>
class alignas(16) ColumnStatistics {
 public:
  static constexpr int kPerLane = ceil_div(kColumns, kWarpSize);

  // From one warp, which has loaded them with a stride of one warp.
  JAXFLASH_DEVICE void assign(const QueryStatistics<kPerLane>& source) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned column = i * kWarpSize + lane_index();
      if (column >= kColumns) continue;
      const unsigned slot = column / 8 * 2 + column % 2;
      offsets_[slot / 4][column % 8 / 2][slot % 4] = source.offsets[i];
      deltas_[slot / 4][column % 8 / 2][slot % 4] = source.deltas[i];
    }
  }

  JAXFLASH_DEVICE float offset(int, int slot) const { return pick(offsets_, slot); }
  JAXFLASH_DEVICE float delta(int, int slot) const { return pick(deltas_, slot); }

 private:
  using Table = float[kColumns / 16][4][4];

  JAXFLASH_DEVICE static float pick(const Table& table, int slot) {
    const float4 four = *reinterpret_cast<const float4*>(table[slot / 4][lane_index() % 4]);
    return slot % 4 == 0 ? four.x : slot % 4 == 1 ? four.y : slot % 4 == 2 ? four.z : four.w;
  }

  Table offsets_;
  Table deltas_;
};

// Replaces scores, whose logits are `factor` times as large, by their probabilities.
template <int kColumns, class Statistics>
JAXFLASH_DEVICE void restore_probabilities(Fragment<kColumns>& scores, float factor,
                                           const Statistics& statistics, bool large) {
  if (__builtin_expect(large, false)) {
    // Rounded as the forward pass rounded the maximum, which must come out as exactly zero.
    scores.each([&](float& x, int half, int slot) {
      const float exponent = __fmul_rn(x, factor) - statistics.offset(half, slot);
      x = fast_exp2((exponent > 0 ? 0.0f : exponent) * kLog2E);
    });
  } else {
    const float multiplier = factor * kLog2E;
    scores.each([&](float& x, int half, int slot) {
      x = fast_exp2(fmaf(x, multiplier, -statistics.offset(half, slot)));
    });
  }
}

}  // namespace jaxflash::cuda
