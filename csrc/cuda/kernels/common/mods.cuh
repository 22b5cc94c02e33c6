// Users' functions, in a kernel that is compiled at run time for one call.
//
// cuda/launch/generated_source.cc prints each program as a function of a "machine", with a call of
// `machine.run<opcode, type, immediate>(operands)` for each instruction. So one text gives a pair's
// values, or bounds on those of many pairs. A fourth argument, `kByPair`, marks a score function's
// loads and sums whose index depends on both the query and the key.
#pragma once

#include "core/operations.h"
#include "core/score_rule.h"
#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/common/shortcuts.h"
#include "cuda/kernels/common/warp.cuh"

// The generated source defines these, and the two functions below.
#ifndef JAXFLASH_CALL_OPTIONS
#define JAXFLASH_MASK_COST 0     // about how many instructions a pair takes
#define JAXFLASH_SCORE_COST 0    // likewise
#define JAXFLASH_UNIFORM_COST 0  // likewise for `UniformMachine`, or 0 if that gains nothing
#define JAXFLASH_POSITIONS 0     // a member of `Positions`
#define JAXFLASH_SCORE_USE 0     // a member of `ScoreUse`
#define JAXFLASH_SUMS 0          // how many instructions add to a gradient
#endif

namespace jaxflash::cuda {

template <class Machine>
JAXFLASH_DEVICE void run_mask_program(Machine& machine);
template <class Machine>
JAXFLASH_DEVICE void run_score_program(Machine& machine);

// A longer program stays in a loop, or it would fill the instruction cache and compile for minutes.
inline constexpr int kLongestUnrolled = 96;
inline constexpr int kLongestRepeated = 384;  // that is written out more than once
inline constexpr bool kUnrollsMask = JAXFLASH_MASK_COST <= kLongestUnrolled;
inline constexpr auto kPositions = static_cast<Positions>(JAXFLASH_POSITIONS);
inline constexpr auto kScoreUse = static_cast<ScoreUse>(JAXFLASH_SCORE_USE);

// An index without its lowest `bits` bits, which all of a thread's pairs share.
struct IndexBase {
  int32_t value = 0;
  int bits = INT32_MAX;  // for none
};

// A position less a key, as the part that all of a thread's pairs share, and a constant.
struct SplitDistance {
  bool is_known = false;
  int32_t shared = 0;
  int32_t skew = 0;
};

// What a score function loads for a whole head. Each load takes two or three trips to L2, which
// nothing in a step would hide.
struct HeadLoads {
  uint32_t words[kMostHeadLoads];
};

// The functions' arguments, or ranges of the last two.
template <class Index = int32_t>
struct ModIndices {
  int32_t b;
  int32_t head;
  Index position;
  Index key;
  SplitDistance distance;
  IndexBase position_base;
  IndexBase key_base;
  HeadLoads loads = {};
  bool knows_loads = false;
};

// What an element of a capture is read as.
template <class Stored>
using Loaded = std::conditional_t<sizeof(Stored) == 1, int32_t, Stored>;

// No kernel writes what it reads of a capture. Unlike `__ldg`, this lets the compiler merge equal
// loads across atomic additions.
template <class Stored>
JAXFLASH_DEVICE Loaded<Stored> read_constant(const Stored* address) {
  std::conditional_t<sizeof(Stored) == 8, uint64_t, uint32_t> bits;
  if constexpr (sizeof(Stored) == 8) {
    asm("ld.global.nc.b64 %0, [%1];" : "=l"(bits) : "l"(address));
  } else if constexpr (sizeof(Stored) == 4) {
    asm("ld.global.nc.b32 %0, [%1];" : "=r"(bits) : "l"(address));
  } else {
    asm("ld.global.nc.u8 %0, [%1];" : "=r"(bits) : "l"(address));
  }
  return bitcast<Loaded<Stored>>(bits);
}

JAXFLASH_DEVICE int index_in(const Capture& capture, int32_t index) {
  return larger(smaller(index, read_constant(&capture.size) - 1), 0);
}

template <class Stored>
JAXFLASH_DEVICE Loaded<Stored> element_of(const Capture& capture, int index) {
  return read_constant(static_cast<const Stored*>(read_constant(&capture.data)) + index);
}

// Atomically.
JAXFLASH_DEVICE void add_unless_zero(float* sum, float x) {
  asm volatile(
      "{ .reg .pred p; setp.neu.f32 p, %1, 0f00000000; @p red.global.add.f32 [%0], %1; }" ::"l"(
          sum),
      "f"(x));
}
JAXFLASH_DEVICE void add_unless_zero(double* sum, double x) {
  if (x != 0) atomicAdd(sum, x);
}

// A thread's sum for one element of a capture's gradient, for as long as its pairs read that one.
template <class Real>
class GradientRun {
 public:
  JAXFLASH_DEVICE void add(const Capture& capture, int32_t unclamped, Real share) {
    const int index = index_in(capture, unclamped);
    gradient_ = static_cast<Real*>(read_constant(&capture.gradient));
    add_unless_zero(gradient_ + index_, index != index_ ? sum_ : 0);
    sum_ = index != index_ ? share : sum_ + share;
    index_ = index;
  }

  // A whole warp calls this. It makes one atomic addition if all its threads end on one element.
  JAXFLASH_DEVICE void finish() {
    if (__all_sync(kAllLanes, index_ == uniform(index_))) {
#pragma unroll
      for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
        sum_ += __shfl_xor_sync(kAllLanes, sum_, lanes);
      if (lane_index() != 0) sum_ = 0;
    }
    add_unless_zero(gradient_ + index_, sum_);
  }

 private:
  Real* gradient_ = nullptr;
  int index_ = 0;
  Real sum_ = 0;
};

template <class Real>
struct GradientRuns {
  bool is_wanted;
  GradientRun<Real> runs[JAXFLASH_SUMS + 1];

  JAXFLASH_DEVICE void finish() {
#pragma unroll
    for (int i = 0; i != JAXFLASH_SUMS; ++i) runs[i].finish();
  }
};

// Computes one pair's values.
template <class Real>
struct PairMachine {
  const Capture* captures;
  ModIndices<> indices;
  Real score = 0;  // but for `factor`
  Real factor = 1;
  Real cotangent = 0;
  GradientRuns<Real>* sums = nullptr;
  Real result = 0;
  Real score_gradient = 0;
  Real slope = 0;  // and what it multiplies: see `ScoreUse::kAddsProduct`
  Real multiplicand = 0;

  // The immediate of an Accumulate is its own number times `kMaxCaptures`, plus its capture's.
  template <Opcode kOpcode, class T, int64_t kImmediate, bool kByPair = false, class A = int,
            class B = A, class C = int>
  JAXFLASH_DEVICE Loaded<T> run(A a = {}, B b = {}, C c = {}) {
    if constexpr (kOpcode == Opcode::kConstant) {
      return constant_of<T>({kOpcode, {}, {0, 0, kImmediate}});
    } else if constexpr (form_of(kOpcode) == Form::kIndex) {
      return kOpcode == Opcode::kBatch   ? indices.b
             : kOpcode == Opcode::kHead  ? indices.head
             : kOpcode == Opcode::kQuery ? indices.position
                                         : indices.key;
    } else if constexpr (form_of(kOpcode) == Form::kReal) {
      return kOpcode == Opcode::kScore ? FullMath::multiply(score, factor) : cotangent;
    } else if constexpr ((kOpcode == Opcode::kAdd || kOpcode == Opcode::kSubtract) && kImmediate) {
      constexpr bool kAdds = kOpcode == Opcode::kAdd;
      return kImmediate == kScoreFirst ? std::fma(score, factor, kAdds ? b : -b)
                                       : std::fma(kAdds ? score : -score, factor, a);
    } else if constexpr (kOpcode == Opcode::kMultiply && kImmediate) {
      slope = (kImmediate & kSubtracted ? -1 : 1) * (kImmediate & kSlopeFirst ? a : b);
      multiplicand = kImmediate & kSlopeFirst ? b : a;
      return apply<kOpcode>(a, b);
    } else if constexpr (kOpcode == Opcode::kRemainder && kImmediate) {
      return a & (b - 1);
    } else if constexpr ((kOpcode == Opcode::kDivide || kOpcode == Opcode::kLess) && kImmediate) {
      constexpr int kBits = kImmediate & kCountBits;
      const IndexBase base = kImmediate & kOfQuery ? indices.position_base
                             : kImmediate & kOfKey ? indices.key_base
                                                   : IndexBase{};
      if (base.bits <= kBits) a = base.value;
      return kOpcode == Opcode::kDivide ? a >> kBits : a < b;
    } else if constexpr (kOpcode == Opcode::kConvert && kImmediate) {
      const SplitDistance split = indices.distance;
      const T distance =
          split.is_known ? T(split.shared) + T(split.skew) : T(indices.position - indices.key);
      return kImmediate == kQueryLessKey   ? distance
             : kImmediate == kKeyLessQuery ? 0 - distance
                                           : std::fabs(distance);
    } else if constexpr (kOpcode == Opcode::kLoad && kImmediate >= Mods::kMaxCaptures) {
      uint32_t& word = indices.loads.words[kImmediate / Mods::kMaxCaptures - 1];
      if (!indices.knows_loads)
        word = bitcast<uint32_t>(run<kOpcode, T, kImmediate % Mods::kMaxCaptures>(a));
      return bitcast<Loaded<T>>(word);
    } else if constexpr (kOpcode == Opcode::kLoad) {
      return element_of<T>(captures[kImmediate], index_in(captures[kImmediate], a));
    } else if constexpr (form_of(kOpcode) == Form::kOutput) {
      return (kOpcode == Opcode::kResult ? result : score_gradient) = a;
    } else if constexpr (kOpcode == Opcode::kAccumulate) {
      if (sums) {
        sums->runs[kImmediate / Mods::kMaxCaptures].add(captures[kImmediate % Mods::kMaxCaptures],
                                                        a,
                                                        sums->is_wanted && cotangent != 0 ? b : 0);
      }
      return b;
    } else if constexpr (kOpcode == Opcode::kSelect) {
      return a ? b : c;
    } else if constexpr (kOpcode == Opcode::kConvert) {
      return convert<T>(a);
    } else if constexpr (kOpcode == Opcode::kBitcast) {
      return bitcast<T>(a);
    } else if constexpr (kOpcode == Opcode::kAbs && std::is_same_v<T, int32_t>) {
      asm("abs.s32 %0, %0;" : "+r"(a));  // which wraps around, in one instruction
      return a;
    } else {
      return apply<kOpcode>(a, b);
    }
  }
};

// The same, in a tile where each `kByPair` index has one value. It takes those from the tile's
// corner, so the compiler works them out once.
template <class Real>
struct UniformMachine {
  template <class T>
  struct Value {
    T own;
    T of_corner;
  };

  PairMachine<Real>& own;
  PairMachine<Real> corner;

  template <Opcode kOpcode, class T, int64_t kImmediate, bool kByPair = false, class... Types>
  JAXFLASH_DEVICE Value<Loaded<T>> run(Value<Types>... operands) {
    const Loaded<T> of_corner = corner.template run<kOpcode, T, kImmediate>(operands.of_corner...);
    if constexpr (!kByPair) {
      return {own.template run<kOpcode, T, kImmediate>(operands.own...), of_corner};
    } else {
      if constexpr (kOpcode == Opcode::kAccumulate) accumulate<kImmediate>(operands...);
      return {of_corner, of_corner};
    }
  }

  template <int64_t kImmediate>
  JAXFLASH_DEVICE void accumulate(Value<int32_t> index, Value<Real> share) {
    own.template run<Opcode::kAccumulate, Real, kImmediate>(index.of_corner, share.own);
  }
};

// The two ways to run a score function on a pair.
struct AnyTile {
  JAXFLASH_DEVICE void operator()(auto& machine) const { run_score_program(machine); }
};

struct UniformTile {
  ModIndices<> corner;

  template <class Real>
  JAXFLASH_DEVICE void operator()(PairMachine<Real>& machine) const {
    UniformMachine<Real> both{machine, {machine.captures, corner}};
    run_score_program(both);
  }
};

template <class Truth = int32_t>  // so that only a kernel with the program instantiates it
JAXFLASH_DEVICE bool mask_mod(const Mask& mask, ModIndices<> indices) {
  PairMachine<Truth> machine{mask.mod, indices};
  run_mask_program(machine);
  return machine.result != 0;
}

template <class Real = float>
JAXFLASH_DEVICE HeadLoads head_loads(const Score& score, int b, int head) {
  PairMachine<Real> machine{score.mod, {b, head}};
  run_score_program(machine);
  return machine.indices.loads;
}

// Its score is `x * factor`.
template <class Real, class Run = AnyTile>
JAXFLASH_DEVICE Real score_mod(const Score& score, ModIndices<> indices, Real x, Real factor = 1,
                               Run run = {}) {
  PairMachine<Real> machine{score.mod, indices, x, factor};
  run(machine);
  // What a bias has hidden stays so.
  return kCertainOptions & kBias && x == -Real{INFINITY} ? x : machine.result;
}

// From the logit's cotangent to that of the function's score `x`. Where the first is zero, as at a
// hidden pair, the function's derivatives may be NaN and reach nothing.
template <class Real, class Run = AnyTile>
JAXFLASH_DEVICE Real differentiate_score_mod(const Score& score, ModIndices<> indices, Real x,
                                             Real cotangent, GradientRuns<Real>& sums,
                                             Run run = {}) {
  PairMachine<Real> machine{score.mod, indices, x, 1, cotangent, &sums};
  run(machine);
  return cotangent == 0 ? cotangent : machine.score_gradient;
}

// For a few values in registers: sets each to `update(value, argument)`, where `each(visit)` calls
// `visit(value, argument)`. A loop cannot index registers, so for a long program it picks each in
// turn from among all.
template <int kCost, class Real, class Argument>
JAXFLASH_DEVICE void update_few(auto each, auto update) {
  if constexpr (kCost <= kLongestRepeated) {
    each([&](Real& x, Argument argument) { x = update(x, argument); });
  } else {
    int count = 0;
    each([&](Real&, Argument) { ++count; });
#pragma unroll 1
    for (int turn = 0; turn < count; ++turn) {
      Real value{};
      Argument own{};
      int index = 0;
      each([&](Real& x, Argument argument) {
        if (index++ == turn) value = x, own = argument;
      });
      value = update(value, own);
      index = 0;
      each([&](Real& x, Argument) { x = index++ == turn ? value : x; });
    }
  }
}

// `position + count`, wrapped around as in JAX.
JAXFLASH_DEVICE int32_t moved_position(int32_t position, int count) {
  return apply<Opcode::kAdd>(position, count);
}

}  // namespace jaxflash::cuda
