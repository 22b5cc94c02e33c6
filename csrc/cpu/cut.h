// An axis in pieces.
#pragma once

#include "core/mask.h"

namespace jaxflash::cpu {

// A block of queries meets one tile of keys at a time. Both begin at multiples of their size, so
// that sums have one order however a call is cut into parts. An invariant forward pass counts its
// tiles from the first key of the queries' segment.
inline constexpr int kBlockQueries = 128;
inline constexpr int kTileKeys = 64;

// An invariant pass starts its sums anew at multiples of this, and joins them in order. So a task
// for each piece of keys gives the bits that one task for all does.
inline constexpr int kPieceKeys = 1024;

// Every piece but the last has `step` elements.
struct Cut {
  int size;
  int step;
  int origin = 0;

  int pieces() const { return ceil_div(size, step); }
  Interval piece(int64_t index) const {
    const int begin = static_cast<int>(index) * step;
    return {origin + begin, origin + smaller(begin + step, size)};
  }
};

inline Cut whole(int size) { return {size, larger(size, 1)}; }

}  // namespace jaxflash::cpu
