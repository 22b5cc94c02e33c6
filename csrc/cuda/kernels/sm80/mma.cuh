// A warp's matrix products on `mma.sync`.
//
// A warp holds one or more "bands" of 16 rows. Loading an operand takes longer than using it once,
// so speed depends on how many bands share each piece of the right operand.
#pragma once

#include "cuda/kernels/sm80/shared_tile.cuh"

namespace jaxflash::cuda::sm80 {

inline constexpr int kBlock = 16;  // operands move in squares of this side

// Which way through a tile a product sums.
enum class Along { kWidth, kRows };

// A tile as one operand of a product, from index `first` of the axis that is not summed.
template <Along kAlong, bool kIsLeft, class Tile>
class Operand {
 public:
  JAXFLASH_DEVICE Operand(const Tile& tile, int first) {
    // The lanes give the rows of four 8 by 8 matrices, in the order that `mma` wants them.
    const unsigned lane = lane_index();
    const bool down_first = kIsLeft == (kAlong == Along::kWidth);
    const unsigned row = down_first ? lane % 16 : lane % 8 + lane / 16 * 8;
    const unsigned column = down_first ? lane / 16 * 8 : lane & 8;
    start_ = kAlong == Along::kWidth ? tile.address(first + row, column)
                                     : tile.address(row, first + column);
  }

  JAXFLASH_DEVICE void operator()(int index, int term, uint32_t (&words)[4]) const {
    if constexpr (kAlong == Along::kWidth) {
      load_matrices(Tile::moved(start_, index, term), words);
    } else {
      load_transposed_matrices(Tile::moved(start_, term, index), words);
    }
  }

  // The same operand, so many of the tile's panels further on.
  JAXFLASH_DEVICE Operand after_panels(int panels) const {
    Operand moved = *this;
    moved.start_ += panels * Tile::kPanelBytes;
    return moved;
  }

 private:
  uint32_t start_;
};

template <Along kAlong, class Tile>
JAXFLASH_DEVICE auto left(const Tile& tile, int first = 0) {
  return Operand<kAlong, true, Tile>(tile, first);
}

template <Along kAlong, class Tile>
JAXFLASH_DEVICE auto right(const Tile& tile, int first = 0) {
  return Operand<kAlong, false, Tile>(tile, first);
}

// A left operand that is already in registers.
template <class Element, int kColumns, int kBands>
JAXFLASH_DEVICE auto left(const PackedFragment<Element, kColumns> (&bands)[kBands]) {
  return [&](int row, int term, uint32_t (&words)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = bands[row / kBlock].registers[term / 4 + i];
  };
}

#define JAXFLASH_MMA(types)                                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
      : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right[0]), "r"(right[1]))

template <class Element>
JAXFLASH_DEVICE void mma(float* sums, const uint32_t* left, const uint32_t* right) {
  if constexpr (std::is_same_v<Element, __half>) {
    JAXFLASH_MMA("f16.f16");
  } else {
    JAXFLASH_MMA("bf16.bf16");
  }
}

#undef JAXFLASH_MMA

// Adds each whole row to `sums[half]`, in all lanes of its quad.
template <class Element, int kColumns>
JAXFLASH_DEVICE void add_row_sums(const PackedFragment<Element, kColumns>& rows, float (&sums)[2]) {
  const uint32_t ones[] = {kOnes<Element>, kOnes<Element>};
  float product[] = {sums[0], 0, sums[1], 0};
#pragma unroll
  for (int i = 0; i < kColumns / 4; i += 4) mma<Element>(product, rows.registers + i, ones);
  sums[0] = product[0];
  sums[1] = product[2];
}

// `sums += left @ right`, over `kDepth` terms.
template <class Element, int kDepth, int kColumns, int kBands, class Left, class Right>
JAXFLASH_DEVICE void add_product(Fragment<kColumns> (&sums)[kBands], Left left, Right right) {
#pragma unroll
  for (int term = 0; term < kDepth; term += kBlock) {
    uint32_t lefts[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) left(band * kBlock, term, lefts[band]);
#pragma unroll
    for (int column = 0; column < kColumns; column += kBlock) {
      uint32_t rights[4];
      right(column, term, rights);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        mma<Element>(sums[band].registers + column / 2, lefts[band], rights);
        mma<Element>(sums[band].registers + column / 2 + 4, lefts[band], rights + 2);
      }
    }
  }
}

template <int kColumns, int kBands>
JAXFLASH_DEVICE void clear_bands(Fragment<kColumns> (&bands)[kBands]) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) clear(bands[band]);
}

// `sums = left @ right`.
template <class Element, int kDepth, int kColumns, int kBands, class Left, class Right>
JAXFLASH_DEVICE void multiply(Fragment<kColumns> (&sums)[kBands], Left left, Right right) {
  clear_bands(sums);
  add_product<Element, kDepth>(sums, left, right);
}

// How a block's warps share a result: in equal patches, as small and then as square as can be. A
// patch's width is a multiple of `kMultiple`, and fits the panels of a tile as wide as the result.
template <int kRows, int kWidth, int kWarps, int kMultiple = 32>
class Patches {
  struct Size {
    int rows = kRows;
    int columns = kWidth;
  };

  static constexpr Size kSize = [] {
    const auto cost = [](Size size) {
      return size.rows * size.columns * 1024 + size.rows + size.columns;
    };
    Size best;
    for (int rows = kWarpRows; rows <= kRows; rows *= 2) {
      for (int columns = kMultiple; columns <= kWidth; columns += kMultiple) {
        const int panel = panel_width(kWidth);
        const bool fits = kWidth % columns == 0 && (panel % columns == 0 || columns % panel == 0) &&
                          kRows / rows * (kWidth / columns) <= kWarps;
        if (fits && cost({rows, columns}) < cost(best)) best = {rows, columns};
      }
    }
    return best;
  }();
  static constexpr int kDown = kRows / kSize.rows;

 public:
  static constexpr int kBands = kSize.rows / kWarpRows;
  static constexpr int kColumns = kSize.columns;
  static constexpr int kCount = kDown * (kWidth / kColumns);
  using Sums = Fragment<kColumns>[kBands];

  JAXFLASH_DEVICE static bool has_one(int warp) { return kCount == kWarps || warp < kCount; }
  JAXFLASH_DEVICE static int row(unsigned warp, int band = 0) {
    return (warp % kDown * kBands + band) * kWarpRows;
  }
  JAXFLASH_DEVICE static int column(unsigned warp) {
    return kCount == kDown ? 0 : warp / kDown * kColumns;
  }
};

}  // namespace jaxflash::cuda::sm80
