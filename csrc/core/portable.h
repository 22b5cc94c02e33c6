// What lets core/ compile for both the host and the device.
#pragma once

#include <cstdint>
#include <cstring>

// The second is for code that only kernels call, whichever kind this compiler makes.
#ifdef __CUDACC__
#define JAXFLASH_INLINE __host__ __device__ __forceinline__
#define JAXFLASH_KERNEL_INLINE __device__ __forceinline__
#else
#define JAXFLASH_INLINE inline __attribute__((always_inline))
#define JAXFLASH_KERNEL_INLINE JAXFLASH_INLINE
#endif

// Before a loop whose unrolling would only cost registers on the device.
#ifdef __CUDA_ARCH__
#define JAXFLASH_ROLLED _Pragma("unroll 1")
#else
#define JAXFLASH_ROLLED
#endif

namespace jaxflash {

template <class T>
JAXFLASH_INLINE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}

template <class T>
JAXFLASH_INLINE constexpr T larger(T a, T b) {
  return a < b ? b : a;
}

template <class T>
JAXFLASH_INLINE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <class To, class From>
JAXFLASH_INLINE To bitcast(From x) {
  static_assert(sizeof(To) == sizeof(From));
  To result;
  memcpy(&result, &x, sizeof x);
  return result;
}

// For counts that are not negative. Does not overflow.
template <class T>
JAXFLASH_INLINE constexpr T ceil_div(T count, T divisor) {
  return count > 0 ? (count - 1) / divisor + 1 : 0;
}

template <class T>
JAXFLASH_INLINE constexpr T round_up(T count, T multiple) {
  return ceil_div(count, multiple) * multiple;
}

}  // namespace jaxflash
