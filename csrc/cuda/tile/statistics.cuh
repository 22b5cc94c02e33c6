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
  bool large;             // in any lane: see kLargestFusedExponent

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

  // Follows `load`, as late as possible.
  JAXFLASH_DEVICE void settle() {
    large = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      large |= offsets[i] != -INFINITY && fabsf(offsets[i]) > kLargestFusedExponent / kLog2E;
    }
    large = __any_sync(kAllLanes, large);
#pragma unroll
    for (int i = 0; i < kCount; ++i) offsets[i] = softmax_offset(offsets[i]) * (large ? 1 : kLog2E);
  }
};

// For a fragment whose rows are queries, in registers.
struct RowStatistics {
  const QueryStatistics<2>& rows;

  JAXFLASH_DEVICE bool is_large() const { return rows.large; }
  JAXFLASH_DEVICE float offset(int half, int) const { return rows.offsets[half]; }
  JAXFLASH_DEVICE float delta(int half, int) const { return rows.deltas[half]; }
  JAXFLASH_DEVICE void fetch_deltas() {}
};

// For a fragment whose columns are queries, in shared memory. One load brings a lane four slots.
template <int kColumns>
struct alignas(16) StatisticsTable {
  static constexpr int kPerLane = ceil_div(kColumns, kWarpSize);
  using Column = float[kColumns / 16][4][4];

  Column offsets;
  Column deltas;
  int large;

  // From one warp, which has loaded them with a stride of one warp.
  JAXFLASH_DEVICE void assign(const QueryStatistics<kPerLane>& source) {
    if (lane_index() == 0) large = source.large;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const unsigned column = i * kWarpSize + lane_index();
      if (column >= kColumns) continue;
      const unsigned slot = column / 8 * 2 + column % 2;
      const auto entry = [&](Column& table) -> float& {
        return table[slot / 4][column % 8 / 2][slot % 4];
      };
      entry(offsets) = source.offsets[i];
      entry(deltas) = source.deltas[i];
    }
  }
};

// A lane's view of such a table. Loads are slow while the tensor cores read shared memory, so the
// first `kEarly` slots are fetched well before their use.
template <int kColumns, int kEarly>
class ColumnStatistics {
 public:
  using Table = StatisticsTable<kColumns>;

  JAXFLASH_DEVICE explicit ColumnStatistics(const Table& table)
      : table_(table), large_(table.large) {
    fetch(table.offsets, offsets_);
  }
  JAXFLASH_DEVICE void fetch_deltas() { fetch(table_.deltas, deltas_); }

  JAXFLASH_DEVICE bool is_large() const { return large_; }
  JAXFLASH_DEVICE float offset(int, int slot) const {
    return slot < kEarly ? offsets_[slot] : pick(table_.offsets, slot);
  }
  JAXFLASH_DEVICE float delta(int, int slot) const {
    return slot < kEarly ? deltas_[slot] : pick(table_.deltas, slot);
  }

 private:
  using Early = float[larger(kEarly, 1)];

  JAXFLASH_DEVICE static float pick(const typename Table::Column& column, int slot) {
    const float4 four = *reinterpret_cast<const float4*>(column[slot / 4][lane_index() % 4]);
    return slot % 4 == 0 ? four.x : slot % 4 == 1 ? four.y : slot % 4 == 2 ? four.z : four.w;
  }

  JAXFLASH_DEVICE static void fetch(const typename Table::Column& column, Early& early) {
#pragma unroll
    for (int slot = 0; slot < kEarly; ++slot) early[slot] = pick(column, slot);
  }

  const Table& table_;
  int large_;
  Early offsets_;
  Early deltas_;
};

// Replaces scores, whose logits are `factor` times as large, by their probabilities, and fetches
// the deltas under cover of that.
template <int kColumns, class Statistics>
JAXFLASH_DEVICE void restore_probabilities(Fragment<kColumns>& scores, float factor,
                                           Statistics& statistics) {
  if (__builtin_expect(statistics.is_large(), false)) {
    // Rounded as the forward pass rounded the maximum, which must come out as exactly zero.
    scores.each([&](float& x, int half, int slot) {
      const float exponent = __fmul_rn(x, factor) - statistics.offset(half, slot);
      x = fast_exp2((exponent > 0 ? 0.0f : exponent) * kLog2E);
    });
    statistics.fetch_deltas();
    __syncwarp();  // Keeps the compiler from merging the two fetches after the branch.
  } else {
    const float multiplier = factor * kLog2E;
    scores.each([&](float& x, int half, int slot) {
      x = fast_exp2(fmaf(x, multiplier, -statistics.offset(half, slot)));
    });
    statistics.fetch_deltas();
  }
}

}  // namespace jaxflash::cuda
