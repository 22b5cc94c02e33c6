// A tile of 16-bit elements in shared memory, in the swizzled layout that TMA writes and wgmma
// reads.
#pragma once

#include "cuda/kernels/common/copy.cuh"
#include "cuda/kernels/sm90/pipeline.cuh"
#include "cuda/kernels/sm90/tensor_map.h"
#include "cuda/kernels/tile/fragment.cuh"
#include "cuda/kernels/tile/panels.cuh"

namespace jaxflash::cuda::sm90 {

// A tile's first token in global memory.
struct TileSource {
  SequenceOrigin origin;
  int head;
  int token;
};

template <int kRows, int kWidth, int kPanelWidthValue = panel_width(kWidth)>
struct alignas(1024) SharedTile : Panels<kRows, kWidth, kPanelWidthValue> {
  using Layout = Panels<kRows, kWidth, kPanelWidthValue>;
  using Layout::kPanelBytes, Layout::kPanels, Layout::kPanelWidth, Layout::kRowBytes;
  static_assert(kRows <= 256, "a panel is one TMA box");

  static constexpr int kHeight = kRows;

  std::byte panels[kPanels][kPanelBytes];

  JAXFLASH_DEVICE uint32_t address(unsigned row, unsigned column) const {
    return shared_address(this) + Layout::offset_of(row, column);
  }

  // One thread calls these three.
  JAXFLASH_DEVICE void load(const TensorMap& map, const TileSource& source, uint64_t* barrier,
                            int first_row = 0, int source_column = 0) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int32_t coordinates[] = {source_column + panel * kPanelWidth,
                                     source.origin.token + source.token, source.head,
                                     source.origin.sequence, source.origin.wrap};
      start_loading_box(panels[panel] + first_row * kRowBytes, map, coordinates, barrier);
    }
  }

  JAXFLASH_DEVICE static void prefetch_to_l2(const TensorMap& map, const TileSource& source) {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      asm volatile(
          "cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
          "r"(panel * kPanelWidth), "r"(source.origin.token + source.token), "r"(source.head),
          "r"(source.origin.sequence), "r"(source.origin.wrap));
    }
  }

  JAXFLASH_DEVICE void send(const TensorMap& map, const TileSource& target) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      const int32_t coordinates[] = {panel * kPanelWidth, target.origin.token + target.token,
                                     target.head, target.origin.sequence, target.origin.wrap};
      start_storing_box(map, coordinates, panels[panel]);
    }
  }

  // Writes a warp's rows. wgmma and TMA see them only after a proxy fence.
  template <class Element, int kColumns>
  JAXFLASH_DEVICE void store(const PackedFragment<Element, kColumns>& fragment, int first_row) {
    const unsigned lane = lane_index();
    const unsigned line = Layout::line_of(lane);
    const uint32_t start =
        shared_address(this) + (first_row + lane % 16) * kRowBytes + (lane / 16 ^ line) * 16;
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      store_matrices(Layout::moved(start, 0, column), fragment.registers + column / 4);
    }
  }

  // The same, with the warp's rows rounded and written as columns.
  template <class Element>
  JAXFLASH_DEVICE void store_transposed(const Fragment<kRows>& fragment, int first_column) {
    static_assert(kPanels == 1);
    PackedFragment<Element, kRows> packed;
    packed.assign(fragment);
    const unsigned lane = lane_index();
    const unsigned row = lane / 16 * 8 + lane % 8;
    const unsigned piece = first_column / 8 + lane / 8 % 2;
    const uint32_t start =
        shared_address(this) + row * kRowBytes + (piece ^ Layout::line_of(row)) * 16;
#pragma unroll
    for (int i = 0; i < kRows; i += 16) {
      store_transposed_matrices(start + i * kRowBytes, packed.registers + i / 4);
    }
  }

  // wgmma's descriptor of the rows from `first_row`, for a product that sums along the width,
  // at the 16 elements from `index`.
  JAXFLASH_DEVICE uint64_t along_width(int first_row, int index) const {
    return descriptor(first_row * kRowBytes,
                      index / kPanelWidth * kPanelBytes + index % kPanelWidth * 2);
  }

  // The same for the panels from `first_panel`, summing along the rows.
  JAXFLASH_DEVICE uint64_t along_rows(int first_panel, int index) const {
    return descriptor(first_panel * kPanelBytes, index * kRowBytes);
  }

  // The same for the last panel, and then for `next`, which lies later and serves every `index`.
  JAXFLASH_DEVICE uint64_t along_rows_then(const void* next, int index) const {
    const uint32_t start = units_of(shared_address(panels[kPanels - 1]));
    const uint32_t offset = index * kRowBytes / 16;
    return with_high_word((start | (units_of(shared_address(next)) - start) << 16) +
                          (offset - (offset << 16)));
  }

 private:
  // Fields, in 16-byte units: address, distance between panels, distance between sets of 8 rows.
  // `constant_offset` is added last, so that each step of a product costs one addition.
  JAXFLASH_DEVICE uint64_t descriptor(int offset, int constant_offset) const {
    return with_high_word(units_of(shared_address(this) + offset) +
                          (constant_offset / 16 + (kPanelBytes / 16 << 16)));
  }

  JAXFLASH_DEVICE static uint32_t units_of(uint32_t address) { return address % (1 << 18) / 16; }

  JAXFLASH_DEVICE static uint64_t with_high_word(uint32_t low) {
    constexpr uint32_t kSwizzle = kRowBytes == 128 ? 1 : 2;
    return uint64_t{kSwizzle << 30 | 8 * kRowBytes / 16} << 32 | low;
  }
};

}  // namespace jaxflash::cuda::sm90
