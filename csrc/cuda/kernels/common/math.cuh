// The arithmetic that core/'s rules are given on a GPU.
#pragma once

#include <cmath>

#include "cuda/kernels/common/warp.cuh"

namespace jaxflash::cuda {

inline constexpr float kLog2E = 1.4426950408889634f;

JAXFLASH_DEVICE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// For the FMA kernels.
struct FullMath {
  // Never fused with what follows, so that every kernel rounds a logit alike. At a huge logit, one
  // unit of difference from the forward pass would overflow the backward pass's exponential.
  JAXFLASH_DEVICE static float multiply(float x, float y) { return __fmul_rn(x, y); }
  JAXFLASH_DEVICE static double multiply(double x, double y) { return __dmul_rn(x, y); }
  JAXFLASH_DEVICE static auto multiply_add(auto x, auto y, auto z) { return std::fma(x, y, z); }
  JAXFLASH_DEVICE static auto divide(auto x, auto y) { return x / y; }
  JAXFLASH_DEVICE static auto abs(auto x) { return std::fabs(x); }
  JAXFLASH_DEVICE static auto tanh(auto x) { return std::tanh(x); }
};

// For the tensor-core kernels.
struct FastMath : FullMath {
  JAXFLASH_DEVICE static float exp(float x) { return fast_exp2(x * kLog2E); }
  JAXFLASH_DEVICE static float log(float x) { return __logf(x); }
  JAXFLASH_DEVICE static float divide(float x, float y) { return __fdividef(x, y); }

  // Within 2^-11 of the result, which is float16's own rounding.
  JAXFLASH_DEVICE static float tanh(float x) {
    float y;
    asm("tanh.approx.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
  }
};

}  // namespace jaxflash::cuda
