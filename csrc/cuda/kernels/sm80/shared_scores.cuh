// Dot products of large heads, which several warps find together.
#pragma once

#include "cuda/kernels/sm80/mma.cuh"

namespace jaxflash::cuda::sm80 {

// A tile of scores in shared memory, laid out as the lanes hold them.
template <int kRows, int kColumns>
class SharedScores {
 public:
  template <int kWidth>
  JAXFLASH_DEVICE void store(const Fragment<kWidth>& fragment, unsigned row, unsigned column) {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float* const x = fragment.registers + 4 * i;
      pieces_[row / kWarpRows][column / 8 + i][lane_index()] = {x[0], x[1], x[2], x[3]};
    }
  }

  template <int kWidth>
  JAXFLASH_DEVICE void load(Fragment<kWidth>& fragment, unsigned row, unsigned column) const {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 piece = pieces_[row / kWarpRows][column / 8 + i][lane_index()];
      float* const x = fragment.registers + 4 * i;
      x[0] = piece.x, x[1] = piece.y, x[2] = piece.z, x[3] = piece.w;
    }
  }

  // Fills the tile with `rows @ columns^T`, over the panels that hold their first `width` terms.
  // Each of `kWarps` takes a patch. Every sum adds its terms in order, as all other kernels' do.
  template <class Element, int kWarps, class Rows, class Columns>
  JAXFLASH_DEVICE void multiply(const Rows& rows, const Columns& columns, int width,
                                unsigned warp) {
    constexpr int kBands = kRows / kWarpRows;
    constexpr int kWidth = kColumns * kBands / kWarps;
    constexpr int kPanelWidth = Rows::kPanelWidth;
    const int row = warp % kBands * kWarpRows;
    const int column = warp / kBands * kWidth;
    const auto lefts = left<Along::kWidth>(rows, row);
    Fragment<kWidth> sums[1];
    clear_bands(sums);
#pragma unroll 1
    for (int panel = 0; panel * kPanelWidth < width; ++panel) {
      if constexpr (kWidth == 8) {
        add_narrow_product<Element>(sums[0], lefts.after_panels(panel), columns, column, panel);
      } else {
        add_product<Element, kPanelWidth>(
            sums, lefts.after_panels(panel),
            right<Along::kWidth>(columns, column).after_panels(panel));
      }
    }
    store(sums[0], row, column);
  }

 private:
  // With only 8 columns, one load has two blocks of their terms.
  template <class Element, class Left, class Columns>
  JAXFLASH_DEVICE static void add_narrow_product(Fragment<8>& sums, Left left,
                                                 const Columns& columns, int column, int panel) {
    const uint32_t start = columns.address(column + lane_index() % 8, lane_index() / 8 * 8) +
                           panel * Columns::kPanelBytes;
    uint32_t rights[4];
#pragma unroll
    for (int term = 0; term < Columns::kPanelWidth; term += kBlock) {
      uint32_t lefts[4];
      left(0, term, lefts);
      if (term % (2 * kBlock) == 0) load_matrices(Columns::moved(start, 0, term), rights);
      mma<Element>(sums.registers, lefts, rights + term / kBlock % 2 * 2);
    }
  }

  float4 pieces_[kRows / kWarpRows][kColumns / 8][kWarpSize];
};

}  // namespace jaxflash::cuda::sm80
