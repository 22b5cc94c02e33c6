// Eight more bits of a 16-bit output, which the backward pass needs for `delta`.
//
// A remainder counts 256ths of the output's last place, as a difference of float32 bit patterns. So
// it is positive where the output was rounded towards zero.
#pragma once

#include "core/portable.h"
#include "core/tensor.h"

namespace jaxflash {

// For bfloat16 or float16: how many of a float32's bits lie below the remainder's.
JAXFLASH_INLINE constexpr int remainder_shift(DType dtype) {
  return dtype == DType::kFloat16 ? 5 : 8;
}

// Of `exact`, which was stored as `rounded`. It must still be clamped to the range of int8.
JAXFLASH_INLINE int32_t unclamped_remainder(float exact, float rounded, int shift) {
  const uint32_t difference = bitcast<uint32_t>(exact) - bitcast<uint32_t>(rounded);
  return static_cast<int32_t>(difference + (1u << (shift - 1))) >> shift;
}

JAXFLASH_INLINE float with_remainder(float rounded, int8_t remainder, int shift) {
  return bitcast<float>(bitcast<uint32_t>(rounded) +
                        static_cast<uint32_t>(remainder * (1 << shift)));
}

}  // namespace jaxflash
