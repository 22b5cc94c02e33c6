// What the first pass learns about segment ids and a mask array, and how kernels read it.
#pragma once

#include "core/mask.h"

namespace jaxflash::cuda {

// The columns of a row's own segment.
struct alignas(16) SegmentSpan {
  Interval columns;  // from the first to the last
  int has_holes;     // whether other segments lie in between
};

// A mask array is summarised in squares of this side.
inline constexpr int kMaskGranule = 64;

// Bits: a tile with only the first is full, one without it is empty.
enum Coverage : uint8_t { kSomeVisible = 1, kSomeHidden = 2 };

struct RowSpan {
  Interval columns;        // the row sees nothing outside these
  bool has_holes = false;  // whether segment ids must still be compared inside them
};

struct Plan {
  const SegmentSpan* query_spans = nullptr;  // [B,T], with segment ids
  const SegmentSpan* key_spans = nullptr;    // [B,S], with segment ids, in the backward pass
  const uint8_t* granules = nullptr;         // Coverage [planes, query granules, key granules]

  // Every rule but the mask array, for any `row >= 0`.
  template <Side kRows>
  JAXFLASH_INLINE RowSpan span(const Mask& mask, int b, int row) const {
    const Interval columns = mask.interval<kRows>(b, row);
    const SegmentSpan* spans = kRows == Side::kQueries ? query_spans : key_spans;
    if (!spans || columns.empty()) return {columns};
    const SegmentSpan segment = spans[int64_t{b} * mask.tokens<kRows>().count + row];
    return {intersection(columns, segment.columns), segment.has_holes != 0};
  }

  // What the mask array does to a tile, erring towards partial. Needs a mask array, and
  // intervals that begin inside the problem; they may end outside it.
  JAXFLASH_INLINE int coverage(const PairArray& array, int b, int head, Interval queries,
                               Interval keys) const {
    const int height = ceil_div(array.queries, kMaskGranule);
    const int width = ceil_div(array.keys, kMaskGranule);
    const uint8_t* plane = granules + array.plane_index(b, head) * height * width;
    const auto granule = [](int index, int count) {
      return smaller(index / kMaskGranule, count - 1);
    };
    int found = 0;
    for (int y = granule(queries.begin, height); y <= granule(queries.end - 1, height); ++y) {
      for (int x = granule(keys.begin, width); x <= granule(keys.end - 1, width); ++x) {
        found |= plane[int64_t{y} * width + x];
      }
    }
    return found;
  }
};

}  // namespace jaxflash::cuda
