// Applying the mask and dropout to a fragment. Both come as one bit an element, which can be worked
// out while the scores are still in the tensor cores, and costs one select an element to apply.
#pragma once

#include "core/call.h"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/pairs.cuh"
#include "cuda/tile/plan.cuh"

namespace jaxflash::cuda {

template <int kColumns>
struct FragmentBits {
  static constexpr int kSlots = Fragment<kColumns>::kSlots;
  static_assert(kSlots < 64);
  using Word = std::conditional_t<kSlots <= 32, uint32_t, uint64_t>;

  Word halves[2];  // bit `slot` of each

  JAXFLASH_DEVICE void set(int half, int slot) { halves[half] |= Word{1} << slot; }

  // Sets the elements whose bit is clear to `filler`.
  JAXFLASH_DEVICE void fill_others(Fragment<kColumns>& fragment, float filler) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        const auto word = static_cast<uint32_t>(halves[half] >> slot / 32 * 32);
        if (!(word & 1u << slot % 32)) fragment(half, slot) = filler;
      }
    }
  }

  // This lane's slots before `column`, which counts from the fragment's first.
  JAXFLASH_DEVICE static Word before(int column) {
    const int reach = clamped(column - lane_column(), 0, kColumns);
    return static_cast<Word>((uint64_t{1} << (reach / 8 * 2 + smaller(reach % 8, 2))) - 1);
  }
};

// The elements that every rule but the mask array leaves visible.
template <Side kSide, int kColumns>
JAXFLASH_DEVICE FragmentBits<kColumns> visible_elements(const Mask& mask, const Plan& plan,
                                                        const Place& place) {
  using Bits = FragmentBits<kColumns>;
  using Word = typename Bits::Word;
  Bits bits;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = place.row + row_in_warp(half);
    const RowSpan span = plan.span<kSide>(mask, place.b, row);
    Word word = Bits::before(span.columns.end - place.column) &
                ~Bits::before(span.columns.begin - place.column);
    if (span.has_holes) {
      const Tokens& columns = mask.tokens<opposite(kSide)>();
      const int32_t segment = mask.tokens<kSide>().segment(place.b, row);
#pragma unroll 4
      for (int slot = 0; slot < Bits::kSlots; ++slot) {
        const int column = smaller(place.column + lane_column() + slot_column(slot), columns.count - 1);
        word &= ~(Word{!same_segment(segment, columns.segment(place.b, column))} << slot);
      }
    }
    bits.halves[half] = word;
  }
  __syncwarp();
  return bits;
}

template <Side kSide, int kColumns>
JAXFLASH_DEVICE void apply_mask_array(const PairArray& array, const Place& place,
                                      FragmentBits<kColumns>& bits) {
  using Word = typename FragmentBits<kColumns>::Word;
  PairWindow<uint8_t, kSide, kColumns>(array, place).read([&](uint8_t visible, int half, int slot) {
    if (!visible) bits.halves[half] &= ~(Word{1} << slot);
  });
}

// Calls `visit(kept, half, slot)` with dropout's decision, unrolled.
template <Side kSide, int kColumns, class Visit>
JAXFLASH_DEVICE void each_dropout_decision(const Attention& attention, const Place& place,
                                           Visit visit) {
  constexpr bool kRowsAreQueries = kSide == Side::kQueries;
  constexpr uint32_t kColumnStep =
      kRowsAreQueries ? DropoutPattern::kKeyStep : DropoutPattern::kQueryStep;
  const DropoutPattern pattern = attention.dropout.pattern(attention.shape, place.b, place.head);
  const int column = place.column + lane_column();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = place.row + row_in_warp(half);
    const uint32_t first =
        kRowsAreQueries ? pattern.counter(row, column) : pattern.counter(column, row);
#pragma unroll
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      visit(pattern.keeps(first + slot_column(slot) * kColumnStep), half, slot);
    }
  }
}

}  // namespace jaxflash::cuda
