// Users' functions, in a kernel that is compiled at run time for one call.
//
// cuda/launch/generated_source.cc prints each program as a function of a "machine", with a call of
// `machine.run<opcode, type, immediate>(operands)` for each instruction. So one text gives a pair's
// values, or bounds on those of many pairs.
#pragma once

#include "core/operations.h"
#include "core/score_rule.h"
#include "cuda/kernels/common/warp.cuh"

// The generated source defines these, and the two functions below.
#ifndef JAXFLASH_CALL_OPTIONS
#define JAXFLASH_MASK_COST 0   // about how many instructions a pair takes
#define JAXFLASH_SCORE_COST 0  // likewise
#define JAXFLASH_SUMS 0        // how many instructions add to a gradient
#endif

namespace jaxflash::cuda {

template <class Machine>
JAXFLASH_DEVICE void run_mask_program(Machine& machine);
template <class Machine>
JAXFLASH_DEVICE void run_score_program(Machine& machine);

// A longer program stays in a loop, or it would fill the instruction cache and compile for minutes.
inline constexpr int kLongestUnrolled = 96;
inline constexpr bool kUnrollsMask = JAXFLASH_MASK_COST <= kLongestUnrolled;
inline constexpr bool kUnrollsScore = JAXFLASH_SCORE_COST <= kLongestUnrolled;

// The functions' arguments, or ranges of the last two.
template <class Index = int32_t>
struct ModIndices {
  int32_t b;
  int32_t head;
  Index position;
  Index key;
};

// No kernel writes what it reads of a capture, so the compiler may keep it.
template <class T>
JAXFLASH_DEVICE T* pointer_in(T* const& member) {
  return reinterpret_cast<T*>(__ldg(reinterpret_cast<const unsigned long long*>(&member)));
}

JAXFLASH_DEVICE int index_in(const Capture& capture, int32_t index) {
  return larger(smaller(index, __ldg(&capture.size) - 1), 0);
}

// What an element of a capture is read as.
template <class Stored>
using Loaded = std::conditional_t<sizeof(Stored) == 1, int32_t, Stored>;

template <class Stored>
JAXFLASH_DEVICE Loaded<Stored> element_of(const Capture& capture, int index) {
  return __ldg(static_cast<const Stored*>(pointer_in(capture.data)) + index);
}

// A thread's sum for one element of a capture's gradient. Neighbouring pairs mostly read the same
// element, so that a warp makes one atomic addition for a whole tile.
template <class Real>
class GradientRun {
 public:
  JAXFLASH_DEVICE void add(const Capture& capture, int32_t unclamped, Real share) {
    const int index = index_in(capture, unclamped);
    gradient_ = static_cast<Real*>(pointer_in(capture.gradient));
    if (share != 0 && index != index_) {
      if (sum_ != 0) atomicAdd(gradient_ + index_, sum_);
      sum_ = 0;
      index_ = index;
    }
    sum_ += share;
  }

  // A whole warp calls this.
  JAXFLASH_DEVICE void finish() {
    const int highest = __reduce_max_sync(kAllLanes, index_);
    if (__all_sync(kAllLanes, index_ == highest || index_ < 0)) {
#pragma unroll
      for (int lanes = 1; lanes < kWarpSize; lanes *= 2)
        sum_ += __shfl_xor_sync(kAllLanes, sum_, lanes);
      index_ = highest;
      if (lane_index() != 0) sum_ = 0;
    }
    if (sum_ != 0) atomicAdd(gradient_ + index_, sum_);
  }

 private:
  Real* gradient_ = nullptr;
  int index_ = -1;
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
  Real score = 0;
  Real cotangent = 0;
  GradientRuns<Real>* sums = nullptr;
  Real result = 0;
  Real score_gradient = 0;

  // The immediate of an Accumulate is its own number times `kMaxCaptures`, plus its capture's.
  template <Opcode kOpcode, class T, int64_t kImmediate, class A = int, class B = A, class C = int>
  JAXFLASH_DEVICE Loaded<T> run(A a = {}, B b = {}, C c = {}) {
    if constexpr (kOpcode == Opcode::kConstant) {
      return constant_of<T>({kOpcode, {}, {0, 0, kImmediate}});
    } else if constexpr (form_of(kOpcode) == Form::kIndex) {
      return kOpcode == Opcode::kBatch   ? indices.b
             : kOpcode == Opcode::kHead  ? indices.head
             : kOpcode == Opcode::kQuery ? indices.position
                                         : indices.key;
    } else if constexpr (form_of(kOpcode) == Form::kReal) {
      return kOpcode == Opcode::kScore ? score : cotangent;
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
    } else {
      return apply<kOpcode>(a, b);
    }
  }
};

template <class Truth = int32_t>  // so that only a kernel with the program instantiates it
JAXFLASH_DEVICE bool mask_mod(const Mask& mask, ModIndices<> indices) {
  PairMachine<Truth> machine{mask.mod, indices};
  run_mask_program(machine);
  return machine.result != 0;
}

template <class Real>
JAXFLASH_DEVICE Real score_mod(const Score& score, ModIndices<> indices, Real x) {
  PairMachine<Real> machine{score.mod, indices, x};
  run_score_program(machine);
  // What a bias has hidden stays so.
  return kCertainOptions & kBias && x == -Real{INFINITY} ? x : machine.result;
}

// From the logit's cotangent to that of the function's score `x`. Where the first is zero, as at a
// hidden pair, the function's derivatives may be NaN and reach nothing.
template <class Real>
JAXFLASH_DEVICE Real differentiate_score_mod(const Score& score, ModIndices<> indices, Real x,
                                             Real cotangent, GradientRuns<Real>& sums) {
  PairMachine<Real> machine{score.mod, indices, x, cotangent, &sums};
  run_score_program(machine);
  return cotangent == 0 ? cotangent : machine.score_gradient;
}

// `position + count`, wrapped around as in JAX.
JAXFLASH_DEVICE int32_t moved_position(int32_t position, int count) {
  return apply<Opcode::kAdd>(position, count);
}

}  // namespace jaxflash::cuda
