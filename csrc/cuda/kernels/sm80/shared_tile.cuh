// A tile of 16-bit elements in shared memory, which a block's own threads fill.
#pragma once

#include "core/mask.h"
#include "cuda/kernels/common/copy.cuh"
#include "cuda/kernels/common/elements.cuh"
#include "cuda/kernels/tile/fragment.cuh"
#include "cuda/kernels/tile/panels.cuh"

namespace jaxflash::cuda::sm80 {

template <int kRows, int kWidth>
class alignas(128) SharedTile : public Panels<kRows, kWidth> {
  using Layout = Panels<kRows, kWidth>;

 public:
  using Layout::kPanelBytes, Layout::kPanelWidth, Layout::kRowBytes, Layout::moved;

  JAXFLASH_DEVICE uint32_t address(unsigned row, unsigned column) const {
    return shared_address(this) + Layout::offset_of(row, column);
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

  // The same for tokens that lie anywhere, and may be FP8, which is widened at once.
  // `token_of(row)` counts from the array's start, and is negative for a row of zeros.
  template <int kThreads, class Element, class TokenOf>
  JAXFLASH_DEVICE void start_gathering(const TokenArray& array, DType dtype, int head,
                                       TokenOf token_of) {
    constexpr int kAcross = kPanelWidth / 8;
    constexpr int kDown = kThreads / kAcross;
    const unsigned thread = fresh_thread_index<kThreads>();
    const int row = thread / kAcross;
    const int column = thread % kAcross * 8;
    const uint32_t target = address(row, column);
    const auto each_piece = [&]<class Stored>(Stored, auto copy) {
#pragma unroll
      for (int down = 0; down < kRows; down += kDown) {
        const int64_t token = token_of(row + down);
        const Stored* const source =
            array.at<Stored>(0, 0, head) + token * array.token_stride() + column;
#pragma unroll
        for (int across = 0; across < kWidth; across += kPanelWidth) {
          copy(moved(target, down, across), source + across,
               token >= 0 && across < array.width - column);
        }
      }
    };
    if (dtype != DType::kFloat8) {
      return each_piece(uint16_t{}, [](uint32_t to, const void* from, bool is_inside) {
        start_copy<16>(to, from, is_inside);
      });
    }
    each_piece(Float8{}, [&](uint32_t to, const void* from, bool is_inside) {
      const uint2 bytes = is_inside ? __ldg(static_cast<const uint2*>(from)) : uint2{};
      const auto widen = [](uint16_t pair) {
        if constexpr (std::is_same_v<Element, __half>) return widen_pair(pair);
        const float2 x = unpack<__half>(widen_pair(pair));
        return pack<Element>(x.x, x.y);
      };
      *reinterpret_cast<uint4*>(bytes_ + (to - shared_address(this))) = {
          widen(bytes.x), widen(bytes.x >> 16), widen(bytes.y), widen(bytes.y >> 16)};
    });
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
  std::byte bytes_[Layout::kBytes];
};

// Waits until the copies of every thread have arrived, and every warp has left what it read before.
JAXFLASH_DEVICE void finish_loading() {
  finish_copies();
  __syncthreads();
}

}  // namespace jaxflash::cuda::sm80
