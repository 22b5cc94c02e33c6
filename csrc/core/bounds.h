// Interval arithmetic on a program's operations, which classes a tile without visiting its pairs.
#pragma once

#include "core/operations.h"

namespace jaxflash {

// Holds both its ends. Those of floats are finite, or else it stands for any value, NaN included.
template <class T>
struct Range {
  T low;
  T high;

  JAXFLASH_INLINE static Range any() {
    if constexpr (std::is_integral_v<T>) {
      return {std::numeric_limits<T>::min(), std::numeric_limits<T>::max()};
    } else {
      return {-T{INFINITY}, T{INFINITY}};
    }
  }
  JAXFLASH_INLINE static Range between(T a, T b) {
    if constexpr (!std::is_integral_v<T>) {
      if (!(a - a == b - b)) return any();
    }
    return {smaller(a, b), larger(a, b)};
  }

  JAXFLASH_INLINE bool may_be_nan() const {
    if constexpr (std::is_integral_v<T>) return false;
    return high - high != 0;
  }
  JAXFLASH_INLINE bool is_single() const { return low == high; }
  JAXFLASH_INLINE bool contains(T x) const { return low <= x && x <= high; }
  JAXFLASH_INLINE Range hull(Range other) const {
    return {smaller(low, other.low), larger(high, other.high)};
  }
};

// The range of an instruction's values, whatever their type.
class Bounds {
 public:
  Bounds() = default;
  template <class T>
  JAXFLASH_INLINE Bounds(Range<T> range) : bytes_{} {
    memcpy(bytes_, &range, sizeof range);
  }

  template <class T>
  JAXFLASH_INLINE Range<T> as() const {
    Range<T> range;
    memcpy(&range, bytes_, sizeof range);
    return range;
  }

 private:
  alignas(8) unsigned char bytes_[16];
};

namespace bounds {

using enum Opcode;
using Wide = Range<int64_t>;

// For an operation that is monotonic in each operand. Rounding keeps that.
template <Opcode kOpcode, class T>
JAXFLASH_INLINE Range<T> corners(Range<T> a, Range<T> b) {
  const auto edge = [&](T x) {
    return Range<T>::between(apply<kOpcode>(x, b.low), apply<kOpcode>(x, b.high));
  };
  return edge(a.low).hull(edge(a.high));
}

// Values that wrap around alike stay in order.
template <class T>
JAXFLASH_INLINE Range<T> wrapped(Wide exact) {
  const auto low = static_cast<T>(exact.low), high = static_cast<T>(exact.high);
  const uint64_t span = static_cast<uint64_t>(exact.high) - exact.low;
  const bool fits = span <= std::numeric_limits<std::make_unsigned_t<T>>::max() && low <= high;
  return fits ? Range<T>{low, high} : Range<T>::any();
}

template <Opcode kOpcode, class T>
JAXFLASH_INLINE Range<T> arithmetic(Range<T> a, Range<T> b) {
  if constexpr (!std::is_integral_v<T>) {
    return corners<kOpcode>(a, b);
  } else if constexpr (kOpcode == kMultiply) {
    constexpr int64_t kLimit = int64_t{1} << 31;
    const Range<T> both = a.hull(b);
    if (both.low < -kLimit || both.high > kLimit) return Range<T>::any();
    return wrapped<T>(corners<kOpcode>(Wide{a.low, a.high}, Wide{b.low, b.high}));
  } else {  // As `wrapped`, but in the type's own width: Hopper's consumers do this in each step.
    using Unsigned = std::make_unsigned_t<T>;
    const T low = apply<kOpcode>(a.low, kOpcode == kAdd ? b.low : b.high);
    const T high = apply<kOpcode>(a.high, kOpcode == kAdd ? b.high : b.low);
    const auto span = [](T low, T high) { return Unsigned(apply<kSubtract>(high, low)); };
    const bool fits = span(low, high) >= span(a.low, a.high) && low <= high;
    return fits ? Range<T>{low, high} : Range<T>::any();
  }
}

template <class T>
JAXFLASH_INLINE Range<T> magnitudes(Range<T> a) {
  if (a.low >= 0) return a;
  if (a.low == Range<T>::any().low) return Range<T>::any();
  return {a.high < 0 ? -a.high : 0, larger(-a.low, a.high)};
}

template <class T>
JAXFLASH_INLINE Range<T> bitwise_and(Range<T> a, Range<T> b) {
  // A constant that keeps the low bits, of values that agree in the others.
  const bool is_field = b.is_single() && b.low >= 0 && !(b.low & apply<kAdd, T>(b.low, 1));
  if (is_field && (a.low | b.low) == (a.high | b.low)) return {a.low & b.low, a.high & b.low};
  if (a.low >= 0 && b.low >= 0) return {0, smaller(a.high, b.high)};
  if (a.low >= 0 || b.low >= 0) return {0, a.low >= 0 ? a.high : b.high};
  return Range<T>::any();
}

template <class T>
JAXFLASH_INLINE Range<T> of_integers(Opcode opcode, Range<T> a, Range<T> b) {
  const bool are_single = a.is_single() && b.is_single();
  const auto only = [](T x) { return Range<T>{x, x}; };
  switch (opcode) {
    case kDivide:
      if (b.low > 0 || b.high < -1) return corners<kDivide>(a, b);
      break;
    case kRemainder:
      if (b.low <= 0) break;
      if (b.is_single() && a.low / b.low == a.high / b.low) return {a.low % b.low, a.high % b.low};
      return {clamped<T>(a.low, 1 - b.high, 0), clamped<T>(a.high, 0, b.high - 1)};
    case kAnd:
      if (are_single) return only(a.low & b.low);
      return a.is_single() ? bitwise_and(b, a) : bitwise_and(a, b);
    case kOr:
    case kXor: {
      if (are_single) return only(opcode == kOr ? a.low | b.low : a.low ^ b.low);
      if (a.low < 0 || b.low < 0) break;
      T ones = a.high | b.high;
      for (unsigned shift = 1; shift < 8 * sizeof(T); shift *= 2) ones |= ones >> shift;
      return {opcode == kOr ? larger(a.low, b.low) : 0, ones};
    }
    case kShiftLeft:
      if (b.low < 0 || b.high > 30) break;
      return arithmetic<kMultiply>(a, {T{1} << b.low, T{1} << b.high});
    case kShiftRight:
      if (b.low >= 0) return corners<kShiftRight>(a, b);
      break;
    case kShiftRightLogical:
      if (b.low >= 0 && a.low >= 0) return corners<kShiftRight>(a, b);
      if (b.low > 0) return {0, apply<kShiftRightLogical, T>(-1, b.low)};
      break;
    default:
      break;
  }
  return Range<T>::any();
}

template <class T>
JAXFLASH_INLINE Range<T> of_floats(Opcode opcode, Range<T> a, Range<T> b) {
  // Kernels have their own versions of these functions, which may also waver in the last bits.
  const auto loosely = [](Range<T> x) {
    const auto error = [](T end) { return std::fabs(end) * T(1e-5) + T(1e-30); };
    return Range<T>::between(x.low - error(x.low), x.high + error(x.high));
  };
  switch (opcode) {
    case kDivide:
      return b.contains(0) ? Range<T>::any() : corners<kDivide>(a, b);
    case kFloor:
      return corners<kFloor>(a, b);
    case kRound:
      return corners<kRound>(a, b);
    case kSqrt:
      return corners<kSqrt>(a, b);
    case kExp:
      return loosely(corners<kExp>(a, b));
    case kLog:
      return loosely(corners<kLog>(a, b));
    case kLog2:
      return loosely(corners<kLog2>(a, b));
    case kTanh:
      return loosely(corners<kTanh>(a, b));
    default:
      return Range<T>::any();
  }
}

template <class T>
JAXFLASH_INLINE Range<int32_t> compared(Opcode opcode, Range<T> a, Range<T> b) {
  if (a.may_be_nan() || b.may_be_nan()) return {0, 1};
  if (opcode == kLess) return {a.high < b.low, a.low < b.high};
  if (opcode == kLessEqual) return {a.high <= b.low, a.low <= b.high};
  return {a.is_single() && b.is_single() && a.low == b.low, a.low <= b.high && b.low <= a.high};
}

template <class T>
JAXFLASH_INLINE Range<T> selected(Range<int32_t> condition, Range<T> if_true, Range<T> if_false) {
  if (!condition.contains(0)) return if_true;
  return condition.is_single() ? if_false : if_false.hull(if_true);
}

template <class To, class From>
JAXFLASH_INLINE Range<To> converted(Range<From> a) {
  if constexpr (std::is_integral_v<To> && std::is_integral_v<From>) {
    return wrapped<To>({a.low, a.high});
  } else {
    return Range<To>::between(convert<To>(a.low), convert<To>(a.high));
  }
}

template <class T>
JAXFLASH_INLINE Range<T> computed(const Instruction& instruction, Range<T> a, Range<T> b) {
  if (a.may_be_nan() || b.may_be_nan()) return Range<T>::any();
  switch (instruction.opcode) {
    case kAdd:
      return arithmetic<kAdd>(a, b);
    case kSubtract:
      return arithmetic<kSubtract>(a, b);
    case kMultiply:
      if (instruction.operand(0) == instruction.operand(1)) a = b = magnitudes(a);
      return arithmetic<kMultiply>(a, b);
    case kMinimum:
      return {smaller(a.low, b.low), smaller(a.high, b.high)};
    case kMaximum:
      return {larger(a.low, b.low), larger(a.high, b.high)};
    case kAbs:
      return magnitudes(a);
    default:
      if constexpr (std::is_integral_v<T>) {
        return of_integers(instruction.opcode, a, b);
      } else {
        return of_floats(instruction.opcode, a, b);
      }
  }
}

}  // namespace bounds

// For an instruction from `kSelect` on, given the bounds of the program's earlier ones.
JAXFLASH_INLINE Bounds bounds_of(const Program& program, int index, const Bounds* known) {
  const Instruction& instruction = program[index];
  const int last = instruction.operand(instruction.arity() - 1);
  return with_type(program[last].type, [&]<class T>(T) -> Bounds {
    const Range<T> a = known[instruction.operand(0)].as<T>(), b = known[last].as<T>();
    switch (instruction.form()) {
      case Form::kSelect:
        return bounds::selected(known[instruction.operand(0)].as<int32_t>(),
                                known[instruction.operand(1)].as<T>(), b);
      case Form::kConvert:
        return with_type(instruction.type, [&]<class To>(To) -> Bounds {
          const bool keeps_order = instruction.opcode == Opcode::kConvert;
          return keeps_order ? bounds::converted<To>(a) : Range<To>::any();
        });
      case Form::kComparison:
        return bounds::compared(instruction.opcode, a, b);
      default:
        return bounds::computed(instruction, a, b);
    }
  });
}

}  // namespace jaxflash
