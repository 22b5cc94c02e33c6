// What device code takes from the standard library and the toolkit, for NVRTC, which has neither.
#pragma once

using int8_t = signed char;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using int32_t = int;
using uint32_t = unsigned;
using int64_t = long;
using uint64_t = unsigned long;
using uintptr_t = unsigned long;

#define INT32_MAX 2147483647
#define INT32_MIN (-INT32_MAX - 1)
#define INFINITY __uint_as_float(0x7F800000u)

namespace std {

enum class byte : unsigned char {};
using nullptr_t = decltype(nullptr);

template <class A, class B>
inline constexpr bool is_same_v = false;
template <class A>
inline constexpr bool is_same_v<A, A> = true;

// Of the types that programs compute in.
template <class T>
inline constexpr bool is_integral_v = is_same_v<T, int32_t> || is_same_v<T, int64_t>;

template <class T>
inline constexpr size_t extent_v = 0;
template <class T, size_t kCount>
inline constexpr size_t extent_v<T[kCount]> = kCount;

template <bool kFirst, class A, class B>
struct conditional {
  using type = A;
};
template <class A, class B>
struct conditional<false, A, B> {
  using type = B;
};
template <bool kFirst, class A, class B>
using conditional_t = typename conditional<kFirst, A, B>::type;

template <class T>
struct decay {
  using type = T;
};
template <class T>
struct decay<T&> : decay<T> {};
template <class T>
struct decay<T&&> : decay<T> {};
template <class T>
struct decay<const T> : decay<T> {};
template <class T>
using decay_t = typename decay<T>::type;

template <class T>
using make_unsigned_t = conditional_t<sizeof(T) == 4, uint32_t, uint64_t>;

// For integers.
template <class T>
struct numeric_limits {
  static constexpr T max() { return T(-1) > 0 ? T(-1) : T(make_unsigned_t<T>(-1) >> 1); }
  static constexpr T min() { return ~max(); }
};

using ::atan2, ::cos, ::erf, ::erfc, ::exp, ::exp2, ::expm1, ::fabs, ::floor, ::fma, ::fmax, ::fmod;
using ::log, ::log1p, ::log2, ::pow, ::rint, ::sin, ::sqrt, ::tanh;

}  // namespace std

struct __half {
  uint16_t bits;

  __half() = default;
  __half(float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const {
    float x;
    asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
    return x;
  }
};

struct __nv_bfloat16 {
  uint16_t bits;

  __nv_bfloat16() = default;
  __nv_bfloat16(float x) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x)); }
  operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};
