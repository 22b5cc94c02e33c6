// Instructions in which each lane works alone on its registers. Approximations are made exact.
#include <algorithm>
#include <cmath>

#include "machine.h"

namespace emulator {
namespace {

// `operands[0] = function(operands[1], ...)`, with inputs of these types.
template <class... Inputs, class Function>
Action lanewise(const Statement& s, Function function) {
  return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) -> Action {
    return [function, result = s.slot(0), inputs = std::array{s.slot(kIndex + 1)...}](Warp& warp) {
      warp.set(result,
               [&](int lane) { return function(warp.get<Inputs>(inputs[kIndex], lane)...); });
    };
  }(std::index_sequence_for<Inputs...>{});
}

uint16_t narrow(float x, bool is_bfloat) {
  if (!is_bfloat) return to_bits(static_cast<_Float16>(x));
  const uint32_t bits = to_bits(x);
  return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

Action convert(const Statement& s) {
  const std::string& to = s.words[s.words.size() - 2];
  const bool is_bfloat = s.has("bf16") || s.has("bf16x2");
  if (to.ends_with("f16x2")) {
    return lanewise<float, float>(s, [=](float high, float low) {
      return uint32_t{narrow(high, is_bfloat)} << 16 | narrow(low, is_bfloat);
    });
  }
  if (s.type().ends_with("f16")) {
    return lanewise<uint16_t>(s, [=](uint16_t x) { return widen(x, is_bfloat); });
  }
  if (s.has("sat"))
    return lanewise<float>(s, [](float x) { return x > 0 ? std::fmin(x, 1.f) : 0; });
  if (s.has("rni") && to == "f32") return lanewise<float>(s, [](float x) { return std::rint(x); });
  if (s.words.size() > 3 && !s.has("rn")) return {};
  return with_type(s.type(), [&]<class From>(From) {
    return with_type(to,
                     [&]<class To>(To) { return lanewise<From>(s, [](From x) { return To(x); }); });
  });
}

// `mov` can also join registers into one, or split one.
Action repack(const Statement& s) {
  const auto& results = s.operands[0].slots;
  const auto& inputs = s.operands[1].slots;
  const int bits = std::stoi(s.type().substr(1)) / (results.size() * inputs.size());
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  return [&, bits, mask](Warp& warp) {
    warp.each([&](int lane) {
      uint64_t whole = inputs.size() == 1 ? warp.slots[inputs[0]][lane] : 0;
      for (size_t i = 0; i < inputs.size(); ++i)
        whole |= (warp.slots[inputs[i]][lane] & mask) << i * bits;
      for (size_t i = 0; i < results.size(); ++i) warp.slots[results[i]][lane] = whole >> i * bits;
    });
  };
}

template <class T>
Action compare(const Statement& s) {
  if (s.operands.size() != 3 || s.operands[0].slots.size() != 1) return {};
  // Bits: true if less, if equal, if greater, if unordered.
  static const std::map<std::string, int> kOutcomes{
      {"lt", 1},  {"eq", 2},  {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6},   {"num", 7},
      {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  return lanewise<T, T>(s, [outcomes = kOutcomes.at(s.words[1])](T a, T b) {
    return (outcomes & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
  });
}

template <class T>
Action on_floats(const Statement& s) {
  const std::string& name = s.name();
  const auto unary = [&](auto function) { return lanewise<T>(s, function); };
  if (name == "fma" && s.has("rm")) {
    return lanewise<T, T, T>(s, [](T a, T b, T c) {
      const long double exact = static_cast<long double>(a) * b + c;
      const T nearest = exact;
      return nearest > exact ? std::nextafter(nearest, T{-INFINITY}) : nearest;
    });
  }
  if (name == "fma") return lanewise<T, T, T>(s, [](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "mul") return lanewise<T, T>(s, std::multiplies<T>());
  if (name == "div") return lanewise<T, T>(s, std::divides<T>());
  if (name == "min") return lanewise<T, T>(s, [](T a, T b) { return std::fmin(a, b); });
  if (name == "max") return lanewise<T, T>(s, [](T a, T b) { return std::fmax(a, b); });
  if (name == "copysign") return lanewise<T, T>(s, [](T a, T b) { return std::copysign(b, a); });
  if (name == "rcp") return unary([](T x) { return 1 / x; });
  if (name == "lg2") return unary([](T x) { return std::log2(x); });
  if (name == "ex2") return unary([](T x) { return x < -126 ? 0 : std::exp2(x); });
  if (name == "tanh") return unary([](T x) { return std::tanh(x); });
  if (name == "abs") return unary([](T x) { return std::fabs(x); });
  return {};
}

template <class T>
Action on_integers(const Statement& s) {
  using Wide = std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>;
  using Count = uint32_t;
  constexpr Count kBits = 8 * sizeof(T);
  const std::string& name = s.name();
  const auto binary = [&](auto function) { return lanewise<T, T>(s, function); };
  if (name == "mul" && s.has("hi"))
    return binary([](T a, T b) { return T(__int128{a} * b >> kBits); });
  if (name == "mul") return binary([](Wide a, Wide b) { return a * b; });
  if (name == "mad" && !s.has("hi")) {
    return lanewise<T, T, Wide>(s, [](Wide a, Wide b, Wide c) { return a * b + c; });
  }
  if (name == "div") return binary([](T a, T b) { return b ? T(a / b) : T(-1); });
  if (name == "rem") return binary([](T a, T b) { return b ? T(a % b) : T(-1); });
  if (name == "min") return binary([](T a, T b) { return std::min(a, b); });
  if (name == "max") return binary([](T a, T b) { return std::max(a, b); });
  if (name == "and") return binary(std::bit_and<T>());
  if (name == "or") return binary(std::bit_or<T>());
  if (name == "xor") return binary(std::bit_xor<T>());
  if (name == "not") return lanewise<T>(s, [](Wide x) { return ~x; });
  if (name == "shl") {
    return lanewise<T, Count>(s, [](Wide x, Count by) { return by < kBits ? x << by : 0; });
  }
  if (name == "shr") {
    return lanewise<T, Count>(s, [](Wide x, Count by) { return by < 64 ? x >> by : x >> 63 >> 1; });
  }
  if (name == "bfi") {
    return lanewise<T, T, Count, Count>(s, [](Wide field, Wide x, Count at, Count length) {
      const Wide mask = ((Wide{1} << length) - 1) << at;
      return (x & ~mask) | (field << at & mask);
    });
  }
  if (name == "bfe" && std::is_unsigned_v<T>) {
    return lanewise<T, Count, Count>(
        s, [](Wide x, Count at, Count length) { return x >> at & ((Wide{1} << length) - 1); });
  }
  if (name == "brev" && kBits == 32) {
    return lanewise<Count>(s, [](Count x) {
      Count reversed = 0;
      for (int i = 0; i < 32; ++i) reversed |= (x >> i & 1) << (31 - i);
      return reversed;
    });
  }
  if (name == "bfind" && s.has("shiftamt") && s.type() == "u32") {
    return lanewise<Count>(s, [](Count x) { return x ? std::countl_zero(x) : -1; });
  }
  return {};
}

}  // namespace

Action arithmetic(const Statement& s) {
  const std::string& name = s.name();
  if (name == "cvt") return convert(s);
  if (name == "cvta" && s.has("shared")) return {};
  if (name == "mov" && s.operands[0].slots.size() + s.operands[1].slots.size() > 2)
    return repack(s);
  if (name == "mov" || name == "cvta") return lanewise<uint64_t>(s, std::identity());
  if (name == "selp") {
    return lanewise<uint64_t, uint64_t, bool>(s, [](auto a, auto b, bool p) { return p ? a : b; });
  }
  if (s.has("cc") || s.has("sat")) return {};
  return with_type(s.type(), [&]<class T>(T) -> Action {
    if (name == "setp") return compare<T>(s);
    if (name == "add") return lanewise<T, T>(s, std::plus<T>());
    if (name == "sub") return lanewise<T, T>(s, std::minus<T>());
    if (name == "neg") return lanewise<T>(s, std::negate<T>());
    if constexpr (std::is_floating_point_v<T>) {
      return on_floats<T>(s);
    } else {
      return on_integers<T>(s);
    }
  });
}

}  // namespace emulator
