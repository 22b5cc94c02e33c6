// Instructions in which each lane works alone on its registers. Approximations are made exact.
#include <algorithm>
#include <cmath>
#include <limits>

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

// Rounds to the nearest, with ties to even, and saturates.
uint8_t narrow_e4m3(float x) {
  if (std::isnan(x)) return 0x7F;
  const float size = std::fmin(std::fabs(x), 448.f);
  const int exponent = std::ilogb(std::fmax(size, 0x1p-6f));
  return std::signbit(x) << 7 | (8 * (exponent + 6) + std::lrint(std::ldexp(size, 3 - exponent)));
}

template <class T>
T saturated(T x) {
  return x > 0 ? std::min(x, T{1}) : 0;
}

// Floats saturate on their way to an integer, and NaN becomes zero.
template <class From, class To>
Action round_to_whole(const Statement& s) {
  return lanewise<From>(s, [mode = s.words[1][1]](double x) {
    x = mode == 'n'   ? std::rint(x)
        : mode == 'z' ? std::trunc(x)
        : mode == 'm' ? std::floor(x)
                      : std::ceil(x);
    if constexpr (std::is_integral_v<To>) {
      using Limits = std::numeric_limits<To>;
      if (std::isnan(x)) return To{};
      if (x <= Limits::min() || x >= Limits::max()) return x > 0 ? Limits::max() : Limits::min();
    }
    return To(x);
  });
}

// To or from floats of 8 or 16 bits.
Action convert_short(const Statement& s, const std::string& to, const std::string& from) {
  const bool is_bfloat = s.has("bf16") || s.has("bf16x2");
  if (to == "f32" && from.ends_with("f16") && !s.has("sat")) {
    return lanewise<uint16_t>(s, [=](uint16_t x) { return widen(x, is_bfloat); });
  }
  const bool saturates = s.has("satfinite");
  if (!s.has("rn") || s.has("relu") || s.has("sat")) return {};
  if (to != "bf16x2" && saturates != (to == "e4m3x2")) return {};
  const auto to_bytes = [](float high, float low) {
    return narrow_e4m3(high) << 8 | narrow_e4m3(low);
  };
  const auto to_halves = [=](float high, float low) {
    return uint32_t{narrow(high, is_bfloat)} << 16 | narrow(low, is_bfloat);
  };
  if (from == "e4m3x2") {
    return lanewise<uint16_t>(
        s, [=](uint16_t x) { return to_halves(widen_e4m3(x >> 8), widen_e4m3(x)); });
  }
  if (from == "f16x2" && to == "e4m3x2") {
    return lanewise<uint32_t>(
        s, [=](uint32_t x) { return to_bytes(widen(x >> 16, false), widen(x, false)); });
  }
  if (from != "f32") return {};
  if (to == "e4m3x2") return lanewise<float, float>(s, to_bytes);
  if (saturates) {
    return lanewise<float, float>(s, [=](float high, float low) {
      constexpr float kLargest = 0x1.FEp127f;
      return to_halves(std::clamp(high, -kLargest, kLargest), std::clamp(low, -kLargest, kLargest));
    });
  }
  if (to.ends_with("f16x2")) return lanewise<float, float>(s, to_halves);
  if (to.ends_with("f16")) return lanewise<float>(s, [=](float x) { return narrow(x, is_bfloat); });
  return {};
}

Action convert(const Statement& s) {
  if (s.has("pack")) {
    if (s.has("s16")) {
      return lanewise<int32_t, int32_t>(s, [](int32_t high, int32_t low) {
        const auto half = [](int32_t x) { return uint16_t(std::clamp(x, -32768, 32767)); };
        return uint32_t{half(high)} << 16 | half(low);
      });
    }
    if (!s.has("s8")) return {};
    return lanewise<int32_t, int32_t, uint32_t>(s, [](int32_t high, int32_t low, uint32_t upper) {
      const auto byte = [](int32_t x) { return uint8_t(std::clamp(x, -128, 127)); };
      return upper << 16 | byte(high) << 8 | byte(low);
    });
  }
  const std::string& to = s.words[s.words.size() - 2];
  const auto is_short = [](const std::string& type) {
    return type.ends_with("f16") || type.ends_with("x2");
  };
  if (is_short(to) || is_short(s.type())) return convert_short(s, to, s.type());
  if (s.has("sat")) {
    return to == "f32" && s.type() == "f32" ? lanewise<float>(s, saturated<float>) : Action();
  }
  return with_type(s.type(), [&]<class From>(From) {
    return with_type(to, [&]<class To>(To) -> Action {
      if constexpr (std::is_floating_point_v<From>) {
        if (s.words[1].ends_with('i')) return round_to_whole<From, To>(s);
      }
      if (s.words.size() > 3 && !s.has("rn")) return {};
      return lanewise<From>(s, [](From x) { return To(x); });
    });
  });
}

// On one 16-bit float, or on a pair. The result is rounded through float32.
Action on_halves(const Statement& s) {
  static const std::map<std::string, float (*)(float, float, float)> kFunctions{
      {"add", [](float a, float b, float) { return a + b; }},
      {"sub", [](float a, float b, float) { return a - b; }},
      {"mul", [](float a, float b, float) { return a * b; }},
      {"fma", [](float a, float b, float c) { return std::fma(a, b, c); }},
      {"min", [](float a, float b, float) { return std::fmin(a, b); }},
      {"max", [](float a, float b, float) { return std::fmax(a, b); }},
      {"ex2", [](float a, float, float) { return std::exp2(a); }}};
  const auto found = kFunctions.find(s.name());
  if (found == kFunctions.end() || s.has("sat") || s.has("relu") || s.has("NaN")) return {};
  return [&s, function = found->second, is_bfloat = s.type()[0] == 'b'](Warp& warp) {
    warp.set(s.slot(0), [&](int lane) {
      const auto half = [&](int bit) {
        float x[3] = {};
        for (size_t i = 1; i < s.operands.size(); ++i) {
          x[i - 1] = widen(warp.slots[s.slot(i)][lane] >> bit, is_bfloat);
        }
        return uint32_t{narrow(function(x[0], x[1], x[2]), is_bfloat)} << bit;
      };
      return half(16) | half(0);
    });
  };
}

// Four bytes, each picked from eight by three bits. A fourth bit asks for the byte's sign instead.
uint32_t permute(uint64_t low, uint64_t high, uint32_t picks) {
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, picks >>= 4) {
    const int8_t byte = (high << 32 | low) >> 8 * (picks & 7);
    result |= uint32_t{uint8_t(picks & 8 ? byte >> 7 : byte)} << 8 * i;
  }
  return result;
}

// Any function of three bits, from its truth table.
uint32_t look_up(uint32_t a, uint32_t b, uint32_t c, uint32_t table) {
  uint32_t result = 0;
  for (int i = 0; i < 8; ++i) {
    if (table >> i & 1) result |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  }
  return result;
}

Action funnel_shift(const Statement& s) {
  return lanewise<uint32_t, uint32_t, uint32_t>(
      s, [left = s.has("l"), wraps = s.has("wrap")](uint64_t low, uint64_t high, uint32_t by) {
        by = wraps ? by % 32 : std::min(by, 32u);
        return uint32_t((high << 32 | low) >> (left ? 32 - by : by));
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
  if (s.has("NaN") || s.has("rm") || s.has("rp") || s.has("rz")) return {};
  if (name == "fma") return lanewise<T, T, T>(s, [](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "mul") return lanewise<T, T>(s, std::multiplies<T>());
  if (name == "div") return lanewise<T, T>(s, std::divides<T>());
  if (name == "min") return lanewise<T, T>(s, [](T a, T b) { return std::fmin(a, b); });
  if (name == "max") return lanewise<T, T>(s, [](T a, T b) { return std::fmax(a, b); });
  if (name == "copysign") return lanewise<T, T>(s, [](T a, T b) { return std::copysign(b, a); });
  if (name == "rcp") return unary([](T x) { return 1 / x; });
  if (name == "sqrt") return unary([](T x) { return std::sqrt(x); });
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
  if (name == "mad" && s.has("hi")) {
    return lanewise<T, T, T>(s, [](T a, T b, T c) { return T((__int128{a} * b >> kBits) + c); });
  }
  if (name == "mad") {
    return lanewise<T, T, Wide>(s, [](Wide a, Wide b, Wide c) { return a * b + c; });
  }
  if (name == "div") return binary([](T a, T b) { return b ? T(a / b) : T(-1); });
  if (name == "rem") return binary([](T a, T b) { return b ? T(a % b) : T(-1); });
  const T floor = s.has("relu") ? T{} : std::numeric_limits<T>::min();
  if (name == "min") return binary([=](T a, T b) { return std::max(std::min(a, b), floor); });
  if (name == "max") return binary([=](T a, T b) { return std::max({a, b, floor}); });
  if (name == "abs") return lanewise<T>(s, [](Wide x) { return x < 0 ? -x : x; });
  if (name == "popc") return lanewise<T>(s, [](uint64_t x) { return std::popcount(x); });
  if (name == "clz") return lanewise<T>(s, [](uint64_t x) { return kBits - std::bit_width(x); });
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
  if (name == "bfe") {
    return lanewise<T, Count, Count>(s, [](Wide x, Count at, Count length) {
      return length ? x >> at << (64 - length) >> (64 - length) : 0;
    });
  }
  if (name == "brev" && kBits == 32) {
    return lanewise<Count>(s, [](Count x) {
      Count reversed = 0;
      for (int i = 0; i < 32; ++i) reversed |= (x >> i & 1) << (31 - i);
      return reversed;
    });
  }
  if (name == "bfind" && std::is_unsigned_v<T>) {
    return lanewise<T>(s, [from_top = s.has("shiftamt")](uint64_t x) {
      const Count width = std::bit_width(x);
      return from_top && x ? kBits - width : width - 1;
    });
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
  using Word = uint32_t;
  if (name == "prmt" && s.words.size() == 2) return lanewise<Word, Word, Word>(s, permute);
  if (name == "lop3" && s.words.size() == 2) return lanewise<Word, Word, Word, Word>(s, look_up);
  if (name == "shf") return funnel_shift(s);
  if (s.type().find("f16") != std::string::npos) return on_halves(s);
  if (s.has("cc") || (s.has("sat") && s.type() != "f32")) return {};
  const Action action = with_type(s.type(), [&]<class T>(T) -> Action {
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
  if (!action || !s.has("sat")) return action;
  return [action, result = s.slot(0)](Warp& warp) {
    action(warp);
    warp.set(result, [&](int lane) { return saturated(warp.get<float>(result, lane)); });
  };
}

}  // namespace emulator
