// What each operation of a program computes: XLA's result, for any operands.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "core/program.h"

namespace jaxflash {

template <class T>
JAXFLASH_INLINE T constant_of(const Instruction& instruction) {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  return bitcast<T>(static_cast<Bits>(instruction.immediate()));
}

// Integers wrap around. Floats saturate, and NaN gives 0.
template <class To, class From>
JAXFLASH_INLINE To convert(From x) {
  if constexpr (std::is_integral_v<To> && !std::is_integral_v<From>) {
    constexpr To kMax = std::numeric_limits<To>::max();
    constexpr From kLimit = -static_cast<From>(-kMax - 1);
    const To inside = static_cast<To>(x < kLimit ? larger(x, -kLimit) : From{0});
    return x >= kLimit ? kMax : inside;
  } else {
    return static_cast<To>(x);
  }
}

// For a divisor that is not zero. The least integer over -1 wraps around.
template <class T>
JAXFLASH_INLINE T quotient(T a, T b) {
  const T divisor = b == -1 ? 1 : b;
  T result;
#ifndef __CUDA_ARCH__
  // This is exact, and processors have no vector division of integers.
  if constexpr (sizeof(T) == 4) {
    result = static_cast<T>(static_cast<double>(a) / divisor);
  } else
#endif
    result = a / divisor;
  return b == -1 ? static_cast<T>(-static_cast<std::make_unsigned_t<T>>(a)) : result;
}

template <Opcode kOpcode, class T>
JAXFLASH_INLINE T apply_to_integers(T a, T b) {
  using enum Opcode;
  using Unsigned = std::make_unsigned_t<T>;
  constexpr Unsigned kLastBit = 8 * sizeof(T) - 1;
  [[maybe_unused]] const Unsigned x = a, y = b;
  if constexpr (kOpcode == kAdd) return x + y;
  if constexpr (kOpcode == kSubtract) return x - y;
  if constexpr (kOpcode == kMultiply) return x * y;
  if constexpr (kOpcode == kDivide) return quotient<T>(a, b == 0 ? 1 : b) | -T{b == 0};
  if constexpr (kOpcode == kRemainder) return x - quotient<T>(a, b == 0 ? 1 : b) * y;
  if constexpr (kOpcode == kMinimum) return smaller(a, b);
  if constexpr (kOpcode == kMaximum) return larger(a, b);
  if constexpr (kOpcode == kAbs) return a < 0 ? -x : x;
  if constexpr (kOpcode == kAnd) return x & y;
  if constexpr (kOpcode == kOr) return x | y;
  if constexpr (kOpcode == kXor) return x ^ y;
  if constexpr (kOpcode == kShiftLeft) return y > kLastBit ? 0 : x << (y & kLastBit);
  if constexpr (kOpcode == kShiftRight) return a >> smaller(y, kLastBit);
  if constexpr (kOpcode == kShiftRightLogical) return y > kLastBit ? 0 : x >> (y & kLastBit);
}

// Each result is rounded by itself, so a caller on the host must not let its compiler fuse two.
template <Opcode kOpcode, class T>
JAXFLASH_INLINE T apply_to_floats(T a, [[maybe_unused]] T b) {
  using enum Opcode;
#ifdef __CUDA_ARCH__
  if constexpr (kOpcode == kSubtract) b = -b;
  if constexpr (kOpcode == kAdd || kOpcode == kSubtract)
    return sizeof(T) == 4 ? T(__fadd_rn(a, b)) : T(__dadd_rn(a, b));
  if constexpr (kOpcode == kMultiply)
    return sizeof(T) == 4 ? T(__fmul_rn(a, b)) : T(__dmul_rn(a, b));
#endif
  if constexpr (kOpcode == kAdd) return a + b;
  if constexpr (kOpcode == kSubtract) return a - b;
  if constexpr (kOpcode == kMultiply) return a * b;
  if constexpr (kOpcode == kDivide) return a / b;
  if constexpr (kOpcode == kRemainder) return std::fmod(a, b);
  if constexpr (kOpcode == kMinimum) return a < b || a != a ? a : b;
  if constexpr (kOpcode == kMaximum) return a > b || a != a ? a : b;
  if constexpr (kOpcode == kAbs) return std::fabs(a);
  if constexpr (kOpcode == kFloor) return std::floor(a);
  if constexpr (kOpcode == kRound) return std::rint(a);
  if constexpr (kOpcode == kSqrt) return std::sqrt(a);
  if constexpr (kOpcode == kExp) return std::exp(a);
  if constexpr (kOpcode == kExpm1) return std::expm1(a);
  if constexpr (kOpcode == kLog) return std::log(a);
  if constexpr (kOpcode == kLog1p) return std::log1p(a);
  if constexpr (kOpcode == kTanh) return std::tanh(a);
  if constexpr (kOpcode == kSin) return std::sin(a);
  if constexpr (kOpcode == kCos) return std::cos(a);
  if constexpr (kOpcode == kErf) return std::erf(a);
  if constexpr (kOpcode == kErfc) return std::erfc(a);
  if constexpr (kOpcode == kExp2) return std::exp2(a);
  if constexpr (kOpcode == kLog2) return std::log2(a);
  if constexpr (kOpcode == kPow) return std::pow(a, b);
  if constexpr (kOpcode == kAtan2) return std::atan2(a, b);
}

// Whether `apply` takes the opcode, with operands of this type.
template <class T>
JAXFLASH_INLINE constexpr bool applies(Opcode opcode) {
  const Form form = form_of(opcode);
  if (form == Form::kComparison || form == Form::kUnary || form == Form::kBinary) return true;
  if (std::is_integral_v<T>) return form == Form::kIntegerBinary;
  return form == Form::kFloatUnary || form == Form::kFloatBinary;
}

template <Opcode kOpcode, class T>
JAXFLASH_INLINE auto apply(T a, T b = {}) {
  static_assert(applies<T>(kOpcode));
  if constexpr (kOpcode == Opcode::kLess) {
    return int32_t{a < b};
  } else if constexpr (kOpcode == Opcode::kLessEqual) {
    return int32_t{a <= b};
  } else if constexpr (kOpcode == Opcode::kEqual) {
    return int32_t{a == b};
  } else if constexpr (std::is_integral_v<T>) {
    return apply_to_integers<kOpcode>(a, b);
  } else {
    return apply_to_floats<kOpcode>(a, b);
  }
}

}  // namespace jaxflash
