// Bounds on a function's values in a rectangle of pairs. See mods.cuh.
#pragma once

#include "core/bounds.h"
#include "cuda/kernels/common/mods.cuh"
#include "cuda/kernels/common/plan.cuh"

namespace jaxflash::cuda {

JAXFLASH_DEVICE ModIndices<Range<int32_t>> ranges_of(ModIndices<> corner, int queries, int keys) {
  const int32_t last = moved_position(corner.position, queries - 1);
  return {corner.b,
          corner.head,
          corner.position <= last ? Range<int32_t>{corner.position, last} : Range<int32_t>::any(),
          {corner.key, corner.key + keys - 1},
          {},
          {},
          {},
          corner.loads};
}

// A load that may read more than `kLongestScan` elements may give any value.
template <int kLongestScan>
struct RangeMachine {
  const Capture* captures;
  ModIndices<Range<int32_t>> indices;
  Range<int32_t> result{};  // of a mask function
  bool is_uniform = true;   // whether each `kByPair` index has one value

  template <Opcode kOpcode, class T, int64_t kImmediate>
  JAXFLASH_DEVICE Range<T> run() const {
    if constexpr (kOpcode == Opcode::kQuery || kOpcode == Opcode::kKey) {
      return kOpcode == Opcode::kQuery ? indices.position : indices.key;
    } else if constexpr (form_of(kOpcode) == Form::kReal) {
      return Range<T>::any();
    } else {
      const T x =
          PairMachine<int32_t>{captures, {indices.b, indices.head}}.run<kOpcode, T, kImmediate>();
      return Range<T>::between(x, x);
    }
  }

  template <Opcode kOpcode, class T, int64_t kImmediate, bool kByPair = false, class A>
  JAXFLASH_DEVICE Range<Loaded<T>> run(const Range<A>& a) {
    if constexpr (form_of(kOpcode) == Form::kOutput) {
      if constexpr (std::is_integral_v<T>) result = a;
      return a;
    } else if constexpr (kOpcode == Opcode::kLoad && kImmediate >= Mods::kMaxCaptures) {
      // Only a caller that has them bounds a score function.
      const auto x = bitcast<Loaded<T>>(indices.loads.words[kImmediate / Mods::kMaxCaptures - 1]);
      return Range<Loaded<T>>::between(x, x);
    } else if constexpr (kOpcode == Opcode::kLoad) {
      if (kByPair) is_uniform &= a.is_single();
      return scan<T>(captures[kImmediate], a);
    } else if constexpr (form_of(kOpcode) == Form::kConvert) {
      return kOpcode == Opcode::kConvert ? bounds::converted<T>(a) : Range<T>::any();
    } else {
      return run<kOpcode, T, kImmediate>(a, a);
    }
  }

  template <Opcode kOpcode, class T, int64_t, bool kByPair = false, class A, class B>
  JAXFLASH_DEVICE Range<T> run(const Range<A>& a, const Range<B>& b) {
    if constexpr (kOpcode == Opcode::kAccumulate) {
      if (kByPair) is_uniform &= a.is_single();
      return b;
    } else if constexpr (form_of(kOpcode) == Form::kComparison) {
      return bounds::compared(kOpcode, a, b);
    } else {
      return bounds::computed({kOpcode, {}, {0, &a != &b}}, a, b);
    }
  }

  template <Opcode, class T, int64_t>
  JAXFLASH_DEVICE Range<T> run(Range<int32_t> condition, Range<T> if_true,
                               Range<T> if_false) const {
    return bounds::selected(condition, if_true, if_false);
  }

 private:
  template <class Stored>
  JAXFLASH_DEVICE static Range<Loaded<Stored>> scan(const Capture& capture,
                                                    Range<int32_t> indices) {
    using Found = Range<Loaded<Stored>>;
    const int first = index_in(capture, indices.low);
    const int last = index_in(capture, indices.high);
    const auto at = [&](int index) {
      const auto x = element_of<Stored>(capture, index);
      return Found::between(x, x);
    };
    Found found = at(last);
    if (last - first >= kLongestScan) return Found::any();
    if constexpr (kLongestScan > 1) {
#pragma unroll 4
      for (int index = first; index < last; ++index) found = found.hull(at(index));
    }
    return found;
  }
};

using MaskBounds = RangeMachine<2 * kMaskBlock>;

// A mask function's `Coverage` of so many queries and keys from `corner`, erring towards partial.
template <class Machine>
JAXFLASH_DEVICE int bound_mask(const Mask& mask, const ModIndices<>& corner, int queries,
                               int keys) {
  Machine machine{mask.mod, ranges_of(corner, queries, keys)};
  run_mask_program(machine);
  if (!machine.result.contains(0)) return kSomeVisible;
  return machine.result.is_single() ? kSomeHidden : kSomeVisible | kSomeHidden;
}

}  // namespace jaxflash::cuda
