// A tile of 16-bit elements in shared memory, swizzled so that 8 rows of a column share no bank.
#pragma once

#include "core/mask.h"
#include "cuda/tile/copy.cuh"
#include "cuda/tile/fragment.cuh"

namespace jaxflash::cuda::sm80 {

JAXFLASH_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

constexpr int panel_width(int width) { return width % 64 == 0 ? 64 : 32; }

// `kRows` rows of `kWidth` elements, stored as one panel of rows after another.
template <int kRows, int kWidth>
class alignas(128) SharedTile {
 public:
  static constexpr int kPanelWidth = panel_width(kWidth);
  static_assert(kWidth % 32 == 0 && kRows % 16 == 0);

  JAXFLASH_DEVICE uint32_t address(unsigned row, unsigned column) const {
    const unsigned line = kRowBytes == 128 ? row % 8 : row / 2 % 4;
    return shared_address(this) + column / kPanelWidth * kPanelBytes + row * kRowBytes +
           (column % kPanelWidth * 2 ^ line * 16);
  }

  // An address moved by constants: a multiple of 8 rows, and columns that carry into no bit of the
  // old column within its panel.
  JAXFLASH_DEVICE static uint32_t moved(uint32_t address, int rows, int columns) {
    return (address ^ columns % kPanelWidth * 2) +
           (columns / kPanelWidth * kPanelBytes + rows * kRowBytes);
  }

  // The whole block starts copying a head's tokens from `first` on. Whatever lies past the array's
  // width or the sequence's length becomes zero, so padding never reaches a product.
  template <int kThreads>
  JAXFLASH_DEVICE void start_loading(const TokenArray& array, int length, int b, int head,
                                     int first) {
    constexpr int kAcross = kPanelWidth / 8;
    constexpr int kDown = kThreads / kAcross;
    static_assert(kRows % kDown == 0);
    const unsigned thread = fresh_thread_index<kThreads>();
    const int row = thread / kAcross;
    const int column = thread % kAcross * 8;
    const uint32_t target = address(row, column);
    const uint16_t* const source = array.at<uint16_t>(b, first + row, head) + column;
#pragma unroll
    for (int down = 0; down < kRows; down += kDown) {
#pragma unroll
      for (int across = 0; across < kWidth; across += kPanelWidth) {
        start_copy<16>(moved(target, down, across), source + down * array.token_stride() + across,
                       down < length - first - row && across < array.width - column);
      }
    }
  }

  // Writes a warp's fragment.
  template <class Element, int kColumns>
  JAXFLASH_DEVICE void store(const Fragment<kColumns>& fragment, int first_row, int first_column) {
    PackedFragment<Element, kColumns> packed;
    packed.assign(fragment);
#if __CUDA_ARCH__ >= 900
    const uint32_t start =
        address(first_row + lane_index() % 16, first_column + lane_index() / 16 * 8);
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      store_matrices(moved(start, 0, column), packed.registers + column / 4);
    }
#else
    const uint32_t start = address(first_row + row_in_warp(0), first_column + lane_column());
#pragma unroll
    for (int i = 0; i < kColumns / 4; ++i) {
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(moved(start, i % 2 * 8, i / 2 * 8)),
                   "r"(packed.registers[i])
                   : "memory");
    }
#endif
  }

 private:
  static constexpr int kRowBytes = 2 * kPanelWidth;
  static constexpr int kPanelBytes = kRows * kRowBytes;

  std::byte bytes_[kWidth / kPanelWidth * kPanelBytes];
};

// Waits until the copies of every thread have arrived, and every warp has left what it read before.
JAXFLASH_DEVICE void finish_loading() {
  finish_copies();
  __syncthreads();
}

template <class Shared>
JAXFLASH_DEVICE Shared& shared_storage() {
  extern __shared__ __align__(128) std::byte storage[];
  return *reinterpret_cast<Shared*>(storage);
}

}  // namespace jaxflash::cuda::sm80
