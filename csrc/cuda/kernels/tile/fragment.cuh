// A tensor core's accumulator, as one thread holds it.
//
// A warp holds 16 rows. Each quad of lanes shares two of them, 8 apart (the "halves"), and each of
// its lanes has two neighbouring columns in every 8 (its "slots", numbered along the row).
#pragma once

#include "core/tensor.h"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/kernels/common/tile_coord.cuh"

namespace jaxflash::cuda {

inline constexpr int kWarpRows = 16;

// Relative to the warp's first row.
JAXFLASH_DEVICE int row_in_warp(int half) { return lane_index() / 4 + 8 * half; }

// A slot's column is `lane_column() + slot_column(slot)`.
JAXFLASH_DEVICE int lane_column() { return lane_index() % 4 * 2; }
JAXFLASH_DEVICE constexpr int slot_column(int slot) { return slot / 2 * 8 + slot % 2; }

template <int kColumns>
struct Fragment {
  static constexpr int kSlots = kColumns / 4;
  static constexpr int kRegisters = 2 * kSlots;

  float registers[kRegisters];

  JAXFLASH_DEVICE float& operator()(int half, int slot) { return registers[index(half, slot)]; }
  JAXFLASH_DEVICE float operator()(int half, int slot) const {
    return registers[index(half, slot)];
  }

  // Calls `visit(element, half, slot)`, unrolled.
  template <class Visit>
  JAXFLASH_DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) visit(registers[i], i / 2 % 2, i / 4 * 2 + i % 2);
  }

 private:
  JAXFLASH_DEVICE static constexpr int index(int half, int slot) {
    return slot / 2 * 4 + half * 2 + slot % 2;
  }
};

// Not `= {}`, which the compiler may turn into a loop, and so move the fragment to local memory.
template <class AnyFragment>
JAXFLASH_DEVICE void clear(AnyFragment& fragment) {
#pragma unroll
  for (int i = 0; i < AnyFragment::kRegisters; ++i) fragment.registers[i] = 0;
}

// A fragment rounded to 16 bits: the left operand of the next product, 16 columns to 4 registers.
template <class Element, int kColumns>
struct PackedFragment {
  static constexpr int kRegisters = kColumns / 4;

  uint32_t registers[kRegisters];

  JAXFLASH_DEVICE void assign(const Fragment<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      registers[i] = pack<Element>(source.registers[2 * i], source.registers[2 * i + 1]);
    }
  }

  // Zeroes each element but those where `keeps(half, slot)`.
  template <class Keeps>
  JAXFLASH_DEVICE void keep_only(Keeps keeps) {
#pragma unroll
    for (int i = 0; i < kRegisters; ++i) {
      if (!keeps(i % 2, i / 2 * 2)) registers[i] &= 0xFFFF0000u;
      if (!keeps(i % 2, i / 2 * 2 + 1)) registers[i] &= 0x0000FFFFu;
    }
  }
};

// A fragment rounded to FP8, 32 columns to 4 registers. Each has four slots of one half.
template <int kColumns>
struct Fp8Fragment {
  static constexpr int kRegisters = kColumns / 8;

  uint32_t registers[kRegisters];
};

JAXFLASH_DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

JAXFLASH_DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

JAXFLASH_DEVICE bool quad_any(bool x) {
  return __ballot_sync(kAllLanes, x) >> lane_index() / 4 * 4 & 0xF;
}

// Transposes the 4 x 4 words of a quad.
JAXFLASH_DEVICE void quad_transpose(uint32_t (&words)[4]) {
#pragma unroll
  for (int distance = 1; distance <= 2; ++distance) {
    const bool upper = lane_index() & distance;
#pragma unroll
    for (int low = 0; low < 4; ++low) {
      if (low & distance) continue;
      const int high = low + distance;
      const uint32_t other = __shfl_xor_sync(kAllLanes, upper ? words[low] : words[high], distance);
      words[low] = upper ? other : words[low];
      words[high] = upper ? words[high] : other;
    }
  }
}

// Writes one of each quad's rows times `factor`, straight from registers in 16-byte pieces. Columns
// from `width`, a multiple of 8, are dropped.
template <class Element, int kColumns>
JAXFLASH_DEVICE void store_row(const Fragment<kColumns>& fragment, int half, float factor,
                               Element* row, int width) {
  static_assert(kColumns % 32 == 0);
  Element* const target = row + 4 * lane_column();
  width -= 4 * lane_column();
#pragma unroll
  for (int offset = 0; offset < kColumns; offset += 32) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int slot = offset / 4 + 2 * i;
      words[i] = pack<Element>(fragment(half, slot) * factor, fragment(half, slot + 1) * factor);
    }
    quad_transpose(words);
    if (offset < width) {
      *reinterpret_cast<uint4*>(target + offset) = {words[0], words[1], words[2], words[3]};
    }
  }
}

// The same for all of a warp's rows, but for those past the sequence's.
template <class Element, int kColumns>
JAXFLASH_DEVICE void store_rows(const Fragment<kColumns>& fragment, const float (&factors)[2],
                                const TokenArray& array, const StoredRows& rows, int head,
                                int first_row, int first_column = 0) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    store_row(fragment, half, factors[half],
              array.at<Element>(rows.batch, rows.first + row, head) + first_column,
              row < rows.count ? array.width - first_column : 0);
  }
}

template <class Element, int kColumns>
JAXFLASH_DEVICE void store_rows(const Fragment<kColumns>& fragment, const float (&factors)[2],
                                const TokenArray& array, int b, int head, int first_row,
                                int first_column = 0) {
  store_rows<Element>(fragment, factors, array, {b, 0, array.tokens}, head, first_row,
                      first_column);
}

// Writes a transposed fragment: its columns are tokens, and the warp's rows 16 of their elements.
template <class Element, int kColumns>
JAXFLASH_DEVICE void store_columns(const PackedFragment<Element, kColumns>& fragment,
                                   const TokenArray& array, int b, int head, int first_token,
                                   int first_element) {
  const int token = first_token + lane_index() / 4 + lane_index() / 2 % 2 * 8;
  const int element = first_element + lane_index() % 2 * 8;
  const int tokens = element < array.width ? array.tokens - token : 0;
  Element* const target = array.at<Element>(b, token, head) + element;
#pragma unroll
  for (int offset = 0; offset < kColumns; offset += 16) {
    uint32_t words[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                   : "=r"(words[i])
                   : "r"(fragment.registers[offset / 4 + i]));
    }
    quad_transpose(words);
    if (offset < tokens) {
      *reinterpret_cast<uint4*>(target + offset * array.token_stride()) = {words[0], words[1],
                                                                           words[2], words[3]};
    }
  }
}

}  // namespace jaxflash::cuda
