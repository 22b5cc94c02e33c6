// Writing core/remainder.h's bytes from a fragment.
#pragma once

#include "core/remainder.h"
#include "cuda/kernels/common/elements.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda {

template <class Element>
inline constexpr int kRemainderShift =
    remainder_shift(std::is_same_v<Element, __half> ? DType::kFloat16 : DType::kBFloat16);

// The remainders of two neighbouring outputs, in two bytes of a word that `join_remainders` knows.
template <class Element>
JAXFLASH_DEVICE uint32_t find_remainders(float low, float high) {
  const uint32_t pair = pack<Element>(low, high);
  uint32_t word;
  if constexpr (std::is_same_v<Element, __half>) {
    const float2 rounded = unpack<Element>(pair);
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(word)
        : "r"(unclamped_remainder(high, rounded.y, kRemainderShift<Element>)),
          "r"(unclamped_remainder(low, rounded.x, kRemainderShift<Element>)));
  } else {  // The shift is by a whole byte, and so can be left to the join.
    asm("cvt.pack.sat.s16.s32 %0, %1, %2;"
        : "=r"(word)
        : "r"(__float_as_uint(high) - (pair & 0xFFFF0000u) + 128),
          "r"(__float_as_uint(low) - (pair << 16) + 128));
  }
  return word;
}

// Four remainders as they lie in memory.
template <class Element>
JAXFLASH_DEVICE uint32_t join_remainders(uint32_t first, uint32_t second) {
  return __byte_perm(first, second, std::is_same_v<Element, __half> ? 0x5410 : 0x7531);
}

// Writes the remainders of what `store_row` would write.
template <class Element, int kColumns>
JAXFLASH_DEVICE void store_row_remainders(const Fragment<kColumns>& fragment, int half,
                                          float factor, int8_t* row, int width) {
  static_assert(kColumns % 32 == 0);
  // In two trades a quad gives each lane 8 columns in every 32, so that stores fill whole sectors.
  const bool is_odd = lane_index() & 1;
  const bool is_upper = lane_index() & 2;
  int8_t* const target = row + 4 * lane_column();
  width -= 4 * lane_column();
  const auto pair = [&](int slot) {
    return find_remainders<Element>(fragment(half, slot) * factor,
                                    fragment(half, slot + 1) * factor);
  };
#pragma unroll
  for (int offset = 0; offset < kColumns; offset += 32) {
    const int slot = offset / 4;
    const uint32_t own[] = {join_remainders<Element>(pair(slot), pair(slot + 2)),
                            join_remainders<Element>(pair(slot + 4), pair(slot + 6))};
    const uint32_t other =
        __shfl_xor_sync(kAllLanes, __byte_perm(own[0], own[1], is_odd ? 0x5410 : 0x7632), 1);
    const uint32_t words[] = {__byte_perm(own[0], other, is_odd ? 0x3254 : 0x5410),
                              __byte_perm(own[1], other, is_odd ? 0x3276 : 0x7610)};
    const uint32_t last = __shfl_xor_sync(kAllLanes, is_upper ? words[0] : words[1], 2);
    if (offset >= width) continue;
    *reinterpret_cast<uint2*>(target + offset) = {is_upper ? last : words[0],
                                                  is_upper ? words[1] : last};
  }
}

// Likewise for `store_rows`, if the call has an array for them.
template <class Element, int kColumns>
JAXFLASH_DEVICE void store_remainders(const Fragment<kColumns>& fragment, const float (&factors)[2],
                                      const TokenArray& array, const StoredRows& rows, int head,
                                      int first_row, int first_column = 0) {
  if (!array.data) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    store_row_remainders<Element>(
        fragment, half, factors[half],
        array.at<int8_t>(rows.batch, rows.first + row, head) + first_column,
        row < rows.count ? array.width - first_column : 0);
  }
}

}  // namespace jaxflash::cuda
