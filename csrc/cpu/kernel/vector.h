// The widest vectors that the compiler's flags allow, and elementary functions of them.
//
// This folder is compiled once for each instruction set, each time into its own namespace. It must
// instantiate nothing from outside that may stay out of line, such as a standard container: the
// linker would keep one copy for all, perhaps with instructions that the processor lacks.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/portable.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class Real>
inline constexpr int kLanes = kVectorBytes / sizeof(Real);

template <class Lane, int kCount>
struct VectorOf {
  typedef Lane Type __attribute__((vector_size(kCount * sizeof(Lane))));
};

// As many of `Lane` as a vector holds of `Real`.
template <class Real, class Lane = Real>
using Vector = typename VectorOf<Lane, kLanes<Real>>::Type;

// As wide as `Real`, so that comparisons of the one can select among the other.
template <class Real>
using Integer = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

template <class Real>
inline constexpr Real kHidden = -INFINITY;

template <class Lane>
JAXFLASH_INLINE Vector<Lane> load(const Lane* address) {
  Vector<Lane> vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Lane>
JAXFLASH_INLINE void store(Lane* address, Vector<Lane> vector) {
  std::memcpy(address, &vector, sizeof vector);
}

template <class Lane>
JAXFLASH_INLINE Vector<Lane> broadcast(Lane value) {
  return value - Vector<Lane>{};
}

template <class Real>
JAXFLASH_INLINE void fill(Real* begin, size_t count, std::type_identity_t<Real> value) {
  for (size_t index = 0; index < count; ++index) begin[index] = value;
}

template <class Real>
JAXFLASH_INLINE Vector<Real> magnitude(Vector<Real> x) {
  using Bits = Vector<Real, Integer<Real>>;
  return (Vector<Real>)((Bits)x & ~(Bits)broadcast<Real>(-0.0));
}

// exp(x) = power * (1 + fraction), where `power` is a power of two.
template <class Real>
struct Exponential {
  Vector<Real> power;
  Vector<Real> fraction;
};

// Below this, exp(x) is subnormal or nearly so, and counts as zero.
template <class Real>
inline constexpr Real kLowestExponent = sizeof(Real) == 4 ? -87 : -708;

// For x from kLowestExponent to minus that, and NaN.
template <class Real>
JAXFLASH_INLINE Exponential<Real> split_exponential(Vector<Real> x) {
  constexpr bool kSingle = sizeof(Real) == 4;
  constexpr int kMantissaBits = kSingle ? 23 : 52;
  // Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
  constexpr Real kRounder = kSingle ? 0x1.8p23 + 127 : 0x1.8p52 + 1023;
  // ln 2 in two parts, the first so short that its product with an exponent is exact.
  constexpr Real kLn2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  constexpr Real kLn2Low = kSingle ? 1.4286068203094173e-6 : 1.9082149292705877e-10;
  // Of the Taylor series, which is then within a tenth of an ulp for |r| <= ln(2) / 2.
  constexpr int kDegree = kSingle ? 7 : 13;

  const Vector<Real> rounded = x * Real(1.4426950408889634) + kRounder;
  const Vector<Real> exponent = rounded - kRounder;
  const Vector<Real> r = x - exponent * kLn2High - exponent * kLn2Low;

  double coefficient = 1;
#pragma GCC unroll 16
  for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  Vector<Real> series = broadcast<Real>(coefficient);
#pragma GCC unroll 16
  for (int k = kDegree; k > 1; --k) {
    coefficient *= k;
    series = series * r + Real(coefficient);
  }
  using Bits = Vector<Real, std::make_unsigned_t<Integer<Real>>>;
  return {(Vector<Real>)((Bits)rounded << kMantissaBits), series * r};
}

// For x up to a little above zero, -inf and NaN included.
template <class Real>
JAXFLASH_INLINE Vector<Real> exp(Vector<Real> x) {
  const Exponential<Real> parts = split_exponential<Real>(x);
  return x < kLowestExponent<Real> ? Vector<Real>{} : parts.power * (parts.fraction + Real(1));
}

// Through exp(-2|x|) - 1, which keeps its precision near zero.
template <class Real>
JAXFLASH_INLINE Vector<Real> tanh(Vector<Real> x) {
  const Vector<Real> exponent = Real(-2) * magnitude<Real>(x);
  const Vector<Real> lowest = broadcast(kLowestExponent<Real>);
  const Exponential<Real> parts = split_exponential<Real>(exponent < lowest ? lowest : exponent);
  const Vector<Real> less_one = parts.power * parts.fraction + (parts.power - Real(1));
  const Vector<Real> negative = less_one / (less_one + Real(2));
  return x > Real(0) ? -negative : negative;
}

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
