// A warpgroup's asynchronous matrix products, 64 rows at a time.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"
#include "cuda/kernels/sm90/wgmma_instruction.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda::sm90 {

inline constexpr int kProductDepth = 16;  // in pairs of bytes
inline constexpr int kWidestProduct = 256;

JAXFLASH_DEVICE void pin_register(float& x) { asm volatile("" : "+f"(x)::"memory"); }
JAXFLASH_DEVICE void pin_register(uint32_t& x) { asm volatile("" : "+r"(x)::"memory"); }

// Stops the compiler from moving uses of a fragment's registers across this point.
template <class AnyFragment>
JAXFLASH_DEVICE void pin(AnyFragment& fragment) {
#pragma unroll
  for (int i = 0; i < AnyFragment::kRegisters; ++i) {
    pin_register(fragment.registers[i]);
  }
}

// Waits until at most `kPending` of the products started so far are unfinished, and hands back
// `fragments`, which the finished ones were using.
template <int kPending, class... Fragments>
JAXFLASH_DEVICE void finish_products(Fragments&... fragments) {
  wgmma_wait<kPending>();
  (pin(fragments), ...);
}

// Starts `result = left[first_row : first_row + 64] @ right[:kColumns]^T`, added to what
// `begin(result)` issues.
template <class Element, int kRows, int kColumns, int kRightRows, int kWidth, int kPanelWidth,
          class Begin = std::nullptr_t>
JAXFLASH_DEVICE void start_dot_products(Fragment<kColumns>& result,
                                        const SharedTile<kRows, kWidth, kPanelWidth>& left,
                                        int first_row, const SharedTile<kRightRows, kWidth>& right,
                                        Begin begin = nullptr) {
  constexpr bool kBegins = !std::is_same_v<Begin, std::nullptr_t>;
  wgmma_fence();
  if constexpr (kBegins) begin(result);
#pragma unroll
  for (int i = 0; i < kWidth; i += kProductDepth) {
    Wgmma<Element, kColumns>::from_shared(result.registers, kBegins || i > 0,
                                          left.along_width(first_row, i), right.along_width(0, i));
  }
  wgmma_commit();
}

// Starts `result = left @ right^T`, or `+=`. Earlier products into `result` may still be running.
template <class Element, int kColumns, int kWidth>
JAXFLASH_DEVICE void continue_dot_products(Fragment<kColumns>& result, bool accumulate,
                                           const SharedTile<kGroupRows, kWidth>& left,
                                           const SharedTile<kColumns, kWidth>& right) {
  if (accumulate) {
    start_dot_products<Element>(result, left, 0, right, [](auto&) {});
  } else {
    start_dot_products<Element>(result, left, 0, right);
  }
}

// Starts `result += left @ right`, or `left^T @ right` if the sum is along the rows of `left`.
template <class Element, Along kLeftAlong, int kWidth>
JAXFLASH_DEVICE void start_adding_products(Fragment<kWidth>& result,
                                           const SharedTile<kGroupRows, kGroupRows>& left,
                                           const SharedTile<kGroupRows, kWidth>& right) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kGroupRows; i += kProductDepth) {
    Wgmma<Element, kWidth, kAlongRows, kLeftAlong>::from_shared(
        result.registers, true,
        kLeftAlong == kAlongRows ? left.along_rows(0, i) : left.along_width(0, i),
        right.along_rows(0, i));
  }
  wgmma_commit();
}

// Starts `result = weights @ right[:kColumns]`, or `+=`. A wider result reads on into the panel
// after `right`, or into the 16 rows at `next`.
template <class Element, int kColumns, int kWidth, int kRows, int kTileWidth, int kPanelWidth,
          class Next = std::nullptr_t>
JAXFLASH_DEVICE void start_weighted_sum(Fragment<kWidth>& result, bool accumulate,
                                        PackedFragment<Element, kColumns>& weights,
                                        const SharedTile<kRows, kTileWidth, kPanelWidth>& right,
                                        Next next = nullptr) {
  constexpr bool kJumps = !std::is_same_v<Next, std::nullptr_t>;
  static_assert(!kJumps || kTileWidth == kPanelWidth);
  constexpr int kCut =
      kWidth > kWidestProduct ? kWidestProduct / 2 : 0;  // Narrower parts would be slower.
  pin(weights);
  pin(result);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kColumns; i += kProductDepth) {
    const uint32_t* words = weights.registers + i / 4;
    const auto part = [&]<int kFirst, int kEnd>(uint64_t descriptor) {
      Wgmma<Element, kEnd - kFirst, kAlongRows>::from_registers(
          result.registers + kFirst / 2, accumulate || i > 0, words, descriptor);
    };
    if constexpr (kCut > 0) part.template operator()<0, kCut>(right.along_rows(0, i));
    if constexpr (kJumps) {
      part.template operator()<kCut, kWidth>(right.along_rows_then(next, i));
    } else {
      part.template operator()<kCut, kWidth>(right.along_rows(kCut / kPanelWidth, i));
    }
  }
  wgmma_commit();
}

// Starts `result = left @ right^T`, or `+=`, in FP8.
template <int kColumns, int kPairs>
JAXFLASH_DEVICE void start_fp8_products(Fragment<kColumns>& result, bool accumulate,
                                        const SharedTile<kGroupRows, kPairs>& left,
                                        const SharedTile<kColumns, kPairs>& right) {
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kPairs; i += kProductDepth) {
    Wgmma<Float8, kColumns>::from_shared(result.registers, accumulate || i > 0,
                                         left.along_width(0, i), right.along_width(0, i));
  }
  wgmma_commit();
}

// The same for a left factor in registers, and `kChunk` rows of `right` from `first_row`.
template <int kChunk, int kColumns, int kRows, int kPairs>
JAXFLASH_DEVICE void start_fp8_sum(Fragment<kColumns>& result, bool accumulate,
                                   Fp8Fragment<kColumns>& weights,
                                   const SharedTile<kRows, kPairs>& right, int first_row) {
  static_assert(kColumns <= 2 * kPairs);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kColumns / 2; i += kProductDepth) {
    const uint32_t* words = weights.registers + i / 4;
    Wgmma<Float8, kChunk>::from_registers(result.registers, accumulate || i > 0, words,
                                          right.along_width(first_row, i));
  }
  wgmma_commit();
}

// Starts `result = left^T @ right`, for one panel of `left` and those of `right` from
// `first_panel`.
template <class Element, int kRows, int kLeftWidth, int kRightWidth, int kPanelWidth, int kWidth>
JAXFLASH_DEVICE void start_transposed_sum(Fragment<kWidth>& result,
                                          const SharedTile<kRows, kLeftWidth>& left, int panel,
                                          const SharedTile<kRows, kRightWidth, kPanelWidth>& right,
                                          int first_panel) {
  static_assert(SharedTile<kRows, kLeftWidth>::kPanelWidth == kGroupRows);
  wgmma_fence();
#pragma unroll
  for (int i = 0; i < kRows; i += kProductDepth) {
    Wgmma<Element, kWidth, kAlongRows>::from_shared(
        result.registers, i > 0, left.along_rows(panel, i), right.along_rows(first_panel, i));
  }
  wgmma_commit();
}

// Starts `sums += left^T @ right^T`, with a fragment for each of these panels of `left`.
template <class Element, int kPanels, int kColumns, int kDepth>
JAXFLASH_DEVICE void start_transposed_products(Fragment<kColumns> (&sums)[kPanels],
                                               const SharedTile<kDepth, kPanels * kGroupRows>& left,
                                               const SharedTile<kColumns, kDepth>& right,
                                               Interval panels) {
#pragma unroll
  for (int panel = panels.begin; panel < panels.end; ++panel) pin(sums[panel]);
  wgmma_fence();
#pragma unroll
  for (int panel = panels.begin; panel < panels.end; ++panel) {
#pragma unroll
    for (int i = 0; i < kDepth; i += kProductDepth) {
      Wgmma<Element, kColumns, kAlongWidth, kAlongRows>::from_shared(
          sums[panel].registers, true, left.along_rows(panel, i), right.along_width(0, i));
    }
  }
  wgmma_commit();
}

}  // namespace jaxflash::cuda::sm90
