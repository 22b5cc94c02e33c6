// The queries' statistics, for a block whose columns are queries.
//
// While the tensor cores read shared memory, a warp's own loads from it take hundreds of cycles. So
// where nothing comes between a product and the subtraction, a statistic is "folded": it enters the
// product as 16 more terms, against a constant left factor.
#pragma once

#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/item_tiles.cuh"
#include "cuda/kernels/tile/statistics.cuh"

namespace jaxflash::cuda::sm90 {

// The left factor that picks one of a column's two numbers. Both sets of 8 terms are the same
// memory, so it is a half where it is not zero.
struct Picker {
  static constexpr uint32_t kHalves = 0x3F003F00u;
  static constexpr int kRegisters = 4;
  uint32_t registers[kRegisters];

  JAXFLASH_DEVICE explicit Picker(int which) {
#pragma unroll
    for (uint32_t& pair : registers) pair = lane_column() / 4 == which ? kHalves : 0;
  }
};

// The same in shared memory, for a kernel with no registers for it. Its 8 rows stand for all 64.
struct alignas(128) StoredPicker {
  uint32_t pairs[kWarpSize];

  // One warp calls this, before the block's first proxy fence.
  JAXFLASH_DEVICE void initialize(int which) { pairs[lane_index()] = Picker(which).registers[0]; }
};

// Two numbers for each column, either of which the tensor cores can add to a product.
template <int kColumns>
class alignas(128) ColumnTerms {
  using Product = Wgmma<__nv_bfloat16, kColumns>;

 public:
  // A number that is not finite spoils the other.
  JAXFLASH_DEVICE void set(unsigned column, float first, float second) {
    terms_[column] = {{split(first), split(second)}};
  }

  // These issue `result = numbers`.
  JAXFLASH_DEVICE void issue(Fragment<kColumns>& result, const Picker& picker) const {
    Product::from_registers(result.registers, false, picker.registers, describe(this, 128));
  }
  JAXFLASH_DEVICE void issue(Fragment<kColumns>& result, const StoredPicker* picker) const {
    Product::from_shared(result.registers, false, describe(picker, 0), describe(this, 128));
  }

 private:
  // A factor with no swizzle, and `stride` bytes between sets of 8 rows.
  JAXFLASH_DEVICE static uint64_t describe(const void* start, uint64_t stride) {
    return stride / 16 << 32 | shared_address(start) % (1 << 18) / 16;
  }

  // Three bfloat16 terms hold a float32.
  JAXFLASH_DEVICE static uint2 split(float number) {
    constexpr uint32_t kHigh = 0xFFFF0000u;
    const uint32_t first = __float_as_uint(number) & kHigh;
    const float rest = number - __uint_as_float(first);
    const uint32_t second = __float_as_uint(rest) & kHigh;
    return {first | second >> 16, __float_as_uint(rest - __uint_as_float(second)) & kHigh};
  }

  Packet<uint2, 2> terms_[kColumns];
};

// A number for each column, to be read by the lanes. One load brings four slots.
template <int kColumns>
class alignas(16) ColumnNumbers {
 public:
  JAXFLASH_DEVICE void set(unsigned column, float number) {
    const unsigned slot = column / 8 * 2 + column % 2;
    numbers_[slot / 4][column % 8 / 2][slot % 4] = number;
  }

  JAXFLASH_DEVICE float at(int slot) const {
    const float4 four = *reinterpret_cast<const float4*>(numbers_[slot / 4][lane_index() % 4]);
    return slot % 4 == 0 ? four.x : slot % 4 == 1 ? four.y : slot % 4 == 2 ? four.z : four.w;
  }

 private:
  float numbers_[kColumns / 16][4][4];
};

struct StoredPickers {
  StoredPicker pickers[2];
};

// One step's, in shared memory.
template <int kColumns, bool kFoldsOffsets, bool kFoldsDeltas, bool kStoresPickers>
class StatisticsTable : public Optional<kStoresPickers, StoredPickers> {
 public:
  static constexpr int kCount = ceil_div(kColumns, kWarpSize);  // for each lane
  using Source = QueryStatistics<kCount>;

  // The tensor cores truncate their sums, so a folded offset is large sooner.
  static constexpr float kLargestExponent = kFoldsOffsets ? 256 : kLargestFusedExponent;

  // From one warp, which has loaded them with a stride of one warp. `large` is what `settle` gave.
  JAXFLASH_DEVICE void assign(const Source& source, int large, float scale) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const unsigned column = i * kWarpSize + lane_index();
      if (column >= kColumns) continue;
      if constexpr (!kFoldsOffsets) offsets_.set(column, source.offsets[i]);
      if constexpr (kFoldsDeltas) {
        constexpr float kHiding = -3e38f;  // in place of -inf
        const float offset = fmaxf(__fdividef(-source.offsets[i], scale * kLog2E), kHiding);
        deltas_.set(column, kFoldsOffsets && !(large >> i & 1) ? offset : 0, -source.deltas[i]);
      } else {
        deltas_.set(column, source.deltas[i]);
      }
    }
    if (kFoldsDeltas) fence_proxy();
  }

  // What `start_dot_products` begins the scores (0) or their cotangents (1) with.
  template <int kWhich>
  JAXFLASH_DEVICE auto beginning() const {
    if constexpr (!(kWhich == 0 ? kFoldsOffsets : kFoldsDeltas)) {
      return nullptr;
    } else if constexpr (!kStoresPickers) {
      Picker picker(kWhich);
      pin(picker);
      return [this, picker](Fragment<kColumns>& result) { deltas_.issue(result, picker); };
    } else {
      return [this](Fragment<kColumns>& result) { deltas_.issue(result, &this->pickers[kWhich]); };
    }
  }

  // What is left to subtract.
  struct View {
    const StatisticsTable& table;
    int flags;
    const BackwardCall& call;
    const TileCoord& coord;

    JAXFLASH_DEVICE bool has_large() const { return flags & Step::kLarge; }
    JAXFLASH_DEVICE auto shifted() const {
      const TileCoord here = afresh(coord);
      const Shifts shifts(call, here, kLargestExponent);
      float2 own[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        own[i] = shifts.of(here.column + i * kWarpSize + lane_index(), 0);
      return [this, own](int half, int slot) {
        const float2 held = own[slot_column(slot) / kWarpSize];
        const int lane = slot_column(slot) + lane_column();
        const float shift = __shfl_sync(kAllLanes, held.x, lane);
        const float remainder = __shfl_sync(kAllLanes, held.y, lane);
        return float2{shift, shift == 0 ? offset(half, slot) : remainder};
      };
    }
    JAXFLASH_DEVICE float offset(int, int slot) const {
      if constexpr (kFoldsOffsets) {
        return 0;
      } else {
        return table.offsets_.at(slot);
      }
    }
    JAXFLASH_DEVICE float delta(int, int slot) const {
      if constexpr (kFoldsDeltas) {
        return 0;
      } else {
        return table.deltas_.at(slot);
      }
    }
  };

 private:
  static_assert(kFoldsDeltas || !kFoldsOffsets);

  std::conditional_t<kFoldsDeltas, ColumnTerms<kColumns>, ColumnNumbers<kColumns>> deltas_;
  // Even if they are folded: with a score function, the host does not know whether they are.
  ColumnNumbers<kColumns> offsets_;
};

}  // namespace jaxflash::cuda::sm90
