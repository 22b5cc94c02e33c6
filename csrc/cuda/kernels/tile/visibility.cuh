// Applying the mask and dropout to a fragment. The mask comes as one bit an element, which can be
// worked out while the scores are still in the tensor cores, and costs one select to apply.
#pragma once

#include "core/call.h"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/kernels/tile/bias_tile.cuh"
#include "cuda/kernels/tile/fragment.cuh"
#include "cuda/kernels/tile/mods.cuh"

namespace jaxflash::cuda {

template <int kColumns>
struct FragmentBits {
  static constexpr int kSlots = Fragment<kColumns>::kSlots;
  static_assert(kSlots < 64);
  using Word = std::conditional_t<kSlots <= 32, uint32_t, uint64_t>;

  Word halves[2];  // bit `slot` of each

  JAXFLASH_DEVICE void set(int half, int slot) { halves[half] |= Word{1} << slot; }

  JAXFLASH_DEVICE bool has(int half, int slot) const {
    return static_cast<uint32_t>(halves[half] >> slot / 32 * 32) & 1u << slot % 32;
  }

  // Sets the elements whose bit is clear to `filler`.
  JAXFLASH_DEVICE void fill_others(Fragment<kColumns>& fragment, float filler) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int slot = 0; slot < kSlots; ++slot) {
        if (!has(half, slot)) fragment(half, slot) = filler;
      }
    }
  }

  // This lane's slots before `column`, which counts from the fragment's first.
  JAXFLASH_DEVICE static Word before(int column) {
    const int reach = clamped(column - lane_column(), 0, kColumns);
    return static_cast<Word>((uint64_t{1} << (reach / 8 * 2 + smaller(reach % 8, 2))) - 1);
  }
};

// The columns that each of a warp's rows may see.
struct WarpSpans {
  int bound;       // lane `row` has the row's begin, and lane `16 + row` its end
  int origin = 0;  // of that row

  template <Side kSide>
  JAXFLASH_DEVICE static WarpSpans of(const Mask& mask, const Plan& plan, const TileCoord& coord) {
    const RowSpan span = plan.span<kSide>(mask, coord.b, coord.row + lane_index() % kWarpRows);
    __syncwarp();
    return {of(span.columns).bound, kIsInvariant ? span.origin : 0};
  }

  // Each lane gives those of row `lane % 16`.
  JAXFLASH_DEVICE static WarpSpans of(Interval columns) {
    return {lane_index() < kWarpRows ? columns.begin : columns.end};
  }

  JAXFLASH_DEVICE bool all_cover(Interval columns) const {
    return __all_sync(kAllLanes,
                      lane_index() < kWarpRows ? bound <= columns.begin : bound >= columns.end);
  }

  template <int kColumns>
  JAXFLASH_DEVICE FragmentBits<kColumns> bits(int first_column) const {
    using Bits = FragmentBits<kColumns>;
    const bool takes_part = !kIsInvariant || (first_column - origin) % kColumns == 0;
    const auto before = [&, own = takes_part ? bound - first_column : 0](int lane) {
      return Bits::before(__shfl_sync(kAllLanes, own, lane));
    };
    return {{before(kWarpRows + row_in_warp(0)) & ~before(row_in_warp(0)),
             before(kWarpRows + row_in_warp(1)) & ~before(row_in_warp(1))}};
  }
};

// A fragment's bits, as `ScoreRule::hide` takes them.
template <Side kSide, int kColumns>
struct VisiblePairs {
  using Word = typename FragmentBits<kColumns>::Word;

  const Mask& mask;
  const TileCoord& coord;
  FragmentBits<kColumns>& bits;

  JAXFLASH_DEVICE void keep_by_segments(auto sees) const {
    const Tokens& rows = mask.tokens<kSide>();
    const Tokens& columns = mask.tokens<opposite(kSide)>();
    const int32_t ids[] = {
        rows.segment(coord.b, smaller(coord.row + row_in_warp(0), rows.count - 1)),
        rows.segment(coord.b, smaller(coord.row + row_in_warp(1), rows.count - 1))};
#pragma unroll 4
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      const int column = coord.column + lane_column() + slot_column(slot);
      const int32_t id = columns.segment(coord.b, smaller(column, columns.count - 1));
      bits.halves[0] &= ~(Word{!sees(ids[0], id)} << slot);
      bits.halves[1] &= ~(Word{!sees(ids[1], id)} << slot);
    }
  }

  JAXFLASH_DEVICE void keep_by_elements(const BiasView& array, auto sees) const {
    // Where rows are keys, each element in flight takes a register.
    constexpr int kPart = kSide == Side::kKeys && kColumns == 128 ? 64 : kColumns;
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kPart) {
      const TileCoord part{coord.b, coord.head, coord.row, coord.column + first};
      FragmentBits<kColumns> hidden{};
      BiasTile<uint8_t, kSide, kPart>(array, part).read([&](uint8_t element, int half, int slot) {
        if (!sees(element)) hidden.set(half, slot);
      });
      bits.halves[0] &= ~(hidden.halves[0] << first / 4);
      bits.halves[1] &= ~(hidden.halves[1] << first / 4);
    }
  }

  JAXFLASH_DEVICE void keep_by_mask_mod() const
    requires kHasMaskMod
  {
    const FragmentIndices<kSide, mask_alignment(kColumns)> indices(mask, coord);
#pragma unroll(kUnrollsMask ? kColumns / 4 : 1)
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      if (!mask_mod(mask, indices.at(0, slot))) bits.halves[0] &= ~(Word{1} << slot);
      if (!mask_mod(mask, indices.at(1, slot))) bits.halves[1] &= ~(Word{1} << slot);
    }
  }
};

template <int kColumns>
JAXFLASH_DEVICE void find_pages(const Pages& pages, const TileCoord& coord,
                                FragmentBits<kColumns>& bits) {
  using Word = typename FragmentBits<kColumns>::Word;
#pragma unroll 1
  for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
    const Word missing =
        pages.page_of(coord.b, coord.column + lane_column() + slot_column(slot)) < 0;
    bits.halves[0] &= ~(missing << slot);
    bits.halves[1] &= ~(missing << slot);
  }
}

// Dropout's decisions for one thread's part of a fragment.
template <Side kSide>
class FragmentDropout {
 public:
  JAXFLASH_DEVICE FragmentDropout(const Attention& attention, const TileCoord& coord)
      : pattern_(attention.dropout.pattern(attention.shape, coord.b, coord.head)) {
    const int row = coord.row + row_in_warp(0);
    const int column = coord.column + lane_column();
    pattern_.start =
        kSide == Side::kQueries ? pattern_.counter(row, column) : pattern_.counter(column, row);
  }

  JAXFLASH_DEVICE bool keeps(int half, int slot) const {
    const int query = kSide == Side::kQueries ? 8 * half : slot_column(slot);
    const int key = kSide == Side::kQueries ? slot_column(slot) : 8 * half;
    return pattern_.keeps(pattern_.counter(query, key), key);
  }

  template <int kColumns>
  JAXFLASH_DEVICE FragmentBits<kColumns> bits() const {
    FragmentBits<kColumns> kept{};
#pragma unroll
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      if (keeps(0, slot)) kept.set(0, slot);
      if (keeps(1, slot)) kept.set(1, slot);
    }
    return kept;
  }

 private:
  DropoutPattern pattern_;  // counting from this thread's first element, whose key is 0 to 7 mod 16
};

}  // namespace jaxflash::cuda
