// A warp's rows of a float32 array, between global memory and a fragment. Widths are even.
#pragma once

#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda::sm90::float32 {

// Rows from `length` on, and columns past the array's, read as zeros.
template <int kWidth>
JAXFLASH_DEVICE Fragment<kWidth> read_rows(const TokenArray& array, int b, int head, int first_row,
                                           int length) {
  Fragment<kWidth> rows;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    const int width = row < length ? array.width - lane_column() : 0;
    const float* const source = array.at<float>(b, row, head) + lane_column();
#pragma unroll
    for (int slot = 0; slot < Fragment<kWidth>::kSlots; slot += 2) {
      float2 pair{};
      if (slot_column(slot) < width) {
        pair = __ldcg(reinterpret_cast<const float2*>(source + slot_column(slot)));
      }
      rows(half, slot) = pair.x;
      rows(half, slot + 1) = pair.y;
    }
  }
  return rows;
}

// Writes each row times its factor. A factor of zero gives zeros, even from NaN.
template <int kWidth>
JAXFLASH_DEVICE void write_rows(const Fragment<kWidth>& rows, const float (&factors)[2],
                                const TokenArray& array, int b, int head, int first_row) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    const int width = row < array.tokens ? array.width - lane_column() : 0;
    float* const target = array.at<float>(b, row, head) + lane_column();
    const auto scaled = [&](int slot) {
      return factors[half] == 0 ? 0.0f : rows(half, slot) * factors[half];
    };
#pragma unroll
    for (int slot = 0; slot < Fragment<kWidth>::kSlots; slot += 2) {
      if (slot_column(slot) < width) {
        *reinterpret_cast<float2*>(target + slot_column(slot)) = {scaled(slot), scaled(slot + 1)};
      }
    }
  }
}

// Adds the rows before `length`, times `factor`, atomically.
template <int kWidth>
JAXFLASH_DEVICE void add_rows(const Fragment<kWidth>& rows, float factor, const TokenArray& array,
                              int b, int head, int first_row, int length) {
  const auto add = [&](auto is_inside) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + row_in_warp(half);
      float* const target = array.at<float>(b, row, head) + lane_column();
#pragma unroll
      for (int slot = 0; slot < Fragment<kWidth>::kSlots; slot += 2) {
        if (!is_inside(row, lane_column() + slot_column(slot))) continue;
        atomicAdd(reinterpret_cast<float2*>(target + slot_column(slot)),
                  float2{rows(half, slot) * factor, rows(half, slot + 1) * factor});
      }
    }
  };
  // An addition that may not happen gets a branch of its own.
  if (first_row + kWarpRows <= length && array.width == kWidth) {
    add([](int, int) { return true; });
  } else {
    add([&](int row, int column) { return row < length && column < array.width; });
  }
  __syncwarp();
}

// Has one warp bring `count` rows into L2, ahead of the warps that will read them.
JAXFLASH_DEVICE void prefetch_rows(const TokenArray& array, int b, int head, int first_row,
                                   int count) {
  constexpr int kLineFloats = 32;
  const int end = smaller(first_row + count, array.tokens);
#pragma unroll 1
  for (int row = first_row + lane_index(); row < end; row += kWarpSize) {
#pragma unroll 1
    for (int column = 0; column < array.width; column += kLineFloats) {
      prefetch_line(array.at<float>(b, row, head) + column);
    }
  }
  __syncwarp();
}

}  // namespace jaxflash::cuda::sm90::float32
