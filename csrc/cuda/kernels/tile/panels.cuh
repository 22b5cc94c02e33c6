// The layout of 16-bit tiles in shared memory. TMA, `wgmma` and `ldmatrix` all take it.
#pragma once

#include "cuda/kernels/common/warp.cuh"

namespace jaxflash::cuda {

constexpr int panel_width(int width) { return width % 64 == 0 ? 64 : 32; }

// `kRows` rows of `kWidth` elements, stored as one panel of rows after another.
template <int kRows, int kWidth, int kPanelWidthValue = panel_width(kWidth)>
struct Panels {
  static constexpr int kPanelWidth = kPanelWidthValue;
  static constexpr int kPanels = kWidth / kPanelWidth;
  static constexpr int kRowBytes = 2 * kPanelWidth;
  static constexpr int kPanelBytes = kRows * kRowBytes;
  static constexpr int kBytes = kPanels * kPanelBytes;
  static_assert(kWidth % 32 == 0 && kRows % 16 == 0, "panels must start on a swizzle period");

  // A row's 16-byte pieces are swizzled by this, so that 8 rows of a column share no bank.
  JAXFLASH_DEVICE static unsigned line_of(unsigned row) {
    return kRowBytes == 128 ? row % 8 : row / 2 % 4;
  }

  JAXFLASH_DEVICE static uint32_t offset_of(unsigned row, unsigned column) {
    return column / kPanelWidth * kPanelBytes + row * kRowBytes +
           (column % kPanelWidth * 2 ^ line_of(row) * 16);
  }

  // An address moved by constants: a multiple of 8 rows, and columns that carry into no bit of the
  // old column within its panel.
  JAXFLASH_DEVICE static uint32_t moved(uint32_t address, int rows, int columns) {
    return (address ^ columns % kPanelWidth * 2) +
           (columns / kPanelWidth * kPanelBytes + rows * kRowBytes);
  }
};

}  // namespace jaxflash::cuda
