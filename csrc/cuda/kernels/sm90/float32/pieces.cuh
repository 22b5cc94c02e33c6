// A float32 as the exact sum of three bfloat16 pieces, which the tensor cores can multiply.
#pragma once

#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda::sm90::float32 {

using Piece = __nv_bfloat16;

// Each is at most 2^-8 of the one before.
enum Rank : int { kHigh, kMiddle, kLow, kRanks };

// Gives a word of two pieces for each rank, `x` first in memory. The first two saturate, so a
// number near the largest stays finite, and an infinity is left to the low piece. That meets only
// the other factor's high piece, and so gives the product its right sign.
JAXFLASH_DEVICE void split(float x, float y, uint32_t (&words)[kRanks]) {
#pragma unroll
  for (int rank = kHigh; rank < kLow; ++rank) {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(words[rank]) : "f"(y), "f"(x));
    x = __fsub_rn(x, __uint_as_float(words[rank] << 16));
    y = __fsub_rn(y, __uint_as_float(words[rank] & 0xFFFF0000u));
  }
  words[kLow] = __byte_perm(__float_as_uint(x), __float_as_uint(y), 0x7632);
}

// Calls `visit<first, second>()` with the ranks of each term of a product, but for the three that
// float32 would round away. The tensor cores truncate their sums, so the smallest come first.
template <class Visit>
JAXFLASH_DEVICE void each_term(Visit visit) {
  visit.template operator()<kLow, kHigh>();
  visit.template operator()<kHigh, kLow>();
  visit.template operator()<kMiddle, kMiddle>();
  visit.template operator()<kMiddle, kHigh>();
  visit.template operator()<kHigh, kMiddle>();
  visit.template operator()<kHigh, kHigh>();
}

// A fragment as the left factor of a product.
template <int kColumns>
struct FragmentPieces {
  using Packed = PackedFragment<Piece, kColumns>;

  Packed ranks[kRanks];

  JAXFLASH_DEVICE explicit FragmentPieces(const Fragment<kColumns>& source) {
#pragma unroll
    for (int i = 0; i < Packed::kRegisters; ++i) {
      uint32_t words[kRanks];
      split(source.registers[2 * i], source.registers[2 * i + 1], words);
#pragma unroll
      for (int rank = 0; rank < kRanks; ++rank) ranks[rank].registers[i] = words[rank];
    }
  }
};

}  // namespace jaxflash::cuda::sm90::float32
