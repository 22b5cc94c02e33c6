// Reading and adding to a bias-like array, in a fragment's layout.
#pragma once

#include "core/mask.h"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda {

// The part of a BiasView under one thread's fragment. Indices are clamped to the array, which
// both broadcasts an axis of extent 1 and keeps a ragged tile in bounds.
template <class Element, Side kSide, int kColumns>
class BiasTile {
 public:
  JAXFLASH_DEVICE BiasTile(const BiasView& array, const TileCoord& coord)
      : BiasTile(array, array.plane_index(coord.b, coord.head), coord) {}

  JAXFLASH_DEVICE BiasTile(const BiasView& array, int64_t plane_index, const TileCoord& coord)
      : column_(coord.column + lane_column()),
        last_column_((kRowsAreQueries ? array.keys : array.queries) - 1),
        column_stride_(kRowsAreQueries ? 1 : array.keys),
        paired_(kRowsAreQueries && array.keys % 2 == 0 && coord.column + kColumns <= array.keys &&
                (!kIsInvariant || coord.column % 8 == 0)),
        in_pieces_(paired_ && array.keys % 8 == 0),
        is_whole_(!kRowsAreQueries && coord.row + kWarpRows <= array.keys &&
                  coord.column + kColumns <= array.queries) {
    Element* const plane =
        static_cast<Element*>(array.data) + plane_index * array.queries * array.keys;
    const int last_row = (kRowsAreQueries ? array.queries : array.keys) - 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int64_t row = smaller(coord.row + row_in_warp(half), last_row);
      rows_[half] = plane + row * (kRowsAreQueries ? array.keys : 1);
    }
  }

  // Calls `visit(element, half, slot)`, unrolled.
  template <class Visit>
  JAXFLASH_DEVICE void read(Visit visit) const {
    const auto read_pair = [&](int half, int slot) {
      using Pair = Packet<Element, 2>;
      const Pair pair = *reinterpret_cast<const Pair*>(rows_[half] + column_ + slot_column(slot));
      visit(pair.elements[0], half, slot);
      visit(pair.elements[1], half, slot + 1);
    };
    if constexpr (kRowsAreQueries && sizeof(Element) == 2 && kColumns >= 32) {
      if (in_pieces_) {
        each_pair<kColumns / 32 * 8>(read_pair);
        return read_pieces(visit);
      }
    }
    if (kRowsAreQueries && paired_) {
      each_pair(read_pair);
    } else if (is_whole_) {
      each_in_whole(
          [&](const Element* element, int half, int slot) { visit(*element, half, slot); });
    } else if (!kRowsAreQueries && last_column_ == 0) {
      const Element of_rows[] = {*rows_[0], *rows_[1]};
      each_pair([&](int half, int slot) {
        visit(of_rows[half], half, slot);
        visit(of_rows[half], half, slot + 1);
      });
    } else {
      each_pair([&](int half, int slot) {
        visit(*address(half, slot), half, slot);
        visit(*address(half, slot + 1), half, slot + 1);
      });
    }
  }

  // Adds atomically. Elements outside the problem must be zero, as hidden ones are.
  JAXFLASH_DEVICE void add(const Fragment<kColumns>& fragment) const {
#if __CUDA_ARCH__ >= 900  // With both of these paths, Hopper's general kernel would spill.
    if (is_whole_ && column_stride_ % 2 == 0) return add_in_pairs_of_rows(fragment);
#else
    if (is_whole_) {
      return each_in_whole(
          [&](float* sum, int half, int slot) { atomicAdd(sum, fragment(half, slot)); });
    }
#endif
    each_pair([&](int half, int slot) {
      const float2 pair{fragment(half, slot), fragment(half, slot + 1)};
      if (pair.x == 0 && pair.y == 0) return;
#if __CUDA_ARCH__ >= 900
      if (paired_) {
        atomicAdd(reinterpret_cast<float2*>(address(half, slot)), pair);
        return;
      }
#endif
      atomicAdd(address(half, slot), pair.x);
      atomicAdd(address(half, slot + 1), pair.y);
    });
  }

 private:
  static constexpr bool kRowsAreQueries = kSide == Side::kQueries;

  // Each whole 32 columns come as 16 bytes a lane: a quarter of the loads.
  template <class Visit>
  JAXFLASH_DEVICE void read_pieces(Visit visit) const {
#pragma unroll
    for (int i = 0; i < kColumns / 32 * 2; ++i) {
      const auto* const row =
          reinterpret_cast<const uint4*>(rows_[i % 2] + column_ + 3 * lane_column());
      const uint4 piece = __ldg(row + i / 2 * 4);
      uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
      quad_transpose(words);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const auto& pair = reinterpret_cast<const Packet<Element, 2>&>(words[j]);
        visit(pair.elements[0], i % 2, i / 2 * 8 + 2 * j);
        visit(pair.elements[1], i % 2, i / 2 * 8 + 2 * j + 1);
      }
    }
  }

  // Calls `visit(address, half, slot)`, with one instruction for each two addresses.
  template <class Visit>
  JAXFLASH_DEVICE void each_in_whole(Visit visit) const {
    Element* const first = rows_[0] + int64_t{column_} * column_stride_;
#pragma unroll
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      Element* const column = first + int64_t{column_stride_} * slot_column(slot);
      visit(column, 0, slot);
      visit(column + 8, 1, slot);
    }
  }

#if __CUDA_ARCH__ >= 900
  // Lanes with neighbouring rows trade halves, which halves the requests that L2 gets.
  JAXFLASH_DEVICE void add_in_pairs_of_rows(const Fragment<kColumns>& fragment) const {
    const bool is_odd = row_in_warp(0) % 2;
    float* const first = rows_[0] + (is_odd ? 7 : 0) + int64_t{column_} * column_stride_;
#pragma unroll
    for (int slot = 0; slot < Fragment<kColumns>::kSlots; ++slot) {
      const float upper = fragment(0, slot), lower = fragment(1, slot);
      const float other = __shfl_xor_sync(kAllLanes, is_odd ? upper : lower, 4);
      atomicAdd(reinterpret_cast<float2*>(first + int64_t{column_stride_} * slot_column(slot)),
                is_odd ? float2{other, lower} : float2{upper, other});
    }
  }
#endif

  template <int kFirstSlot = 0, class Visit>
  JAXFLASH_DEVICE static void each_pair(Visit visit) {
#pragma unroll
    for (int slot = kFirstSlot; slot < Fragment<kColumns>::kSlots; slot += 2) {
      visit(0, slot);
      visit(1, slot);
    }
  }

  JAXFLASH_DEVICE Element* address(int half, int slot) const {
    return rows_[half] +
           int64_t{smaller(column_ + slot_column(slot), last_column_)} * column_stride_;
  }

  Element* rows_[2];
  int column_;
  int last_column_;
  int column_stride_;
  bool paired_;     // whether each two slots are one aligned access
  bool in_pieces_;  // whether each eight columns are
  bool is_whole_;   // whether rows are keys, and no index needs clamping
};

// Has one warp bring a tile of the array into L2, ahead of the warps that will read it.
JAXFLASH_DEVICE void prefetch_bias_tile(const BiasView& array, int element_bytes, int b, int head,
                                        Interval queries, Interval keys) {
  constexpr int kLineBytes = 128;
  queries = intersection(queries, {0, array.queries});
  keys = intersection(keys, {0, array.keys});
  const int bytes = (keys.end - keys.begin) * element_bytes;
  const int64_t first_row = array.plane_index(b, head) * array.queries;
#pragma unroll 1
  for (int query = queries.begin + lane_index(); query < queries.end; query += kWarpSize) {
    const std::byte* row = static_cast<const std::byte*>(array.data) +
                           ((first_row + query) * array.keys + keys.begin) * element_bytes;
#pragma unroll 1
    for (int offset = 0; offset < bytes; offset += kLineBytes) {
      prefetch_line(row + offset);
    }
  }
  __syncwarp();
}

}  // namespace jaxflash::cuda
