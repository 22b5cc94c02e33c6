// Which keys a query sees.
//
// Every rule is stated for the "rows" of one side against the "columns" of the other, so the same
// code gives a query its keys and, in the backward pass, a key its queries.
#pragma once

#include "core/portable.h"
#include "core/tensor.h"

namespace jaxflash {

struct Capture;

enum class Side { kQueries, kKeys };

JAXFLASH_INLINE constexpr Side opposite(Side side) {
  return side == Side::kQueries ? Side::kKeys : Side::kQueries;
}

// Half-open. Empty when `begin >= end`.
struct Interval {
  int begin = 0;
  int end = 0;

  JAXFLASH_INLINE bool empty() const { return begin >= end; }
  JAXFLASH_INLINE bool contains(int index) const { return begin <= index && index < end; }
  JAXFLASH_INLINE bool covers(Interval other) const {
    return begin <= other.begin && other.end <= end;
  }
};

JAXFLASH_INLINE Interval intersection(Interval a, Interval b) {
  return {larger(a.begin, b.begin), smaller(a.end, b.end)};
}

// The smallest interval that covers both.
JAXFLASH_INLINE Interval hull(Interval a, Interval b) {
  if (a.empty()) return b;
  if (b.empty()) return a;
  return {smaller(a.begin, b.begin), larger(a.end, b.end)};
}

// What the mask knows about the tokens of one side. Every array is optional.
struct Tokens {
  int count = 0;
  const int32_t* lengths = nullptr;   // [B]
  const int32_t* segments = nullptr;  // [B, count]; given for both sides or neither
  // [B, count]: a further query offset for each token, the same throughout a segment on both
  // sides. It gives each packed sequence its own alignment.
  const int32_t* shifts = nullptr;

  // Tokens from here on are padding: whatever they hold must reach no result.
  JAXFLASH_INLINE int length(int b) const {
    return lengths ? clamped<int>(lengths[b], 0, count) : count;
  }
  JAXFLASH_INLINE int32_t segment(int b, int token) const {
    return segments[int64_t{b} * count + token];
  }
};

// For ids, or vectors of them.
JAXFLASH_INLINE auto same_segment(auto a, auto b) { return a == b && a >= 0; }

// A window side that hides nothing, whatever the offsets.
inline constexpr int64_t kOpenWindow = int64_t{1} << 40;

// A query sees a key when the key is in its `interval`, their segments are the same, and `array`
// is not zero there.
struct Mask {
  Tokens queries;
  Tokens keys;
  int64_t window_left = kOpenWindow;
  int64_t window_right = kOpenWindow;  // 0 when causal
  const int32_t* windows = nullptr;  // [B,2]: a further left and right side, which may be negative
  int64_t query_offset = 0;
  const int32_t* query_offsets = nullptr;  // [B], added to `query_offset`
  BiasView array;                          // one byte an element
  // On a GPU, not null if there is a mask function: the call's captures, in the device's memory.
  const Capture* mod = nullptr;

  template <Side kSide>
  JAXFLASH_INLINE const Tokens& tokens() const {
    return kSide == Side::kQueries ? queries : keys;
  }

  // The column at distance zero from a row: for a query, its position. Needs `row < count`.
  template <Side kRows>
  JAXFLASH_INLINE int64_t diagonal(int b, int row) const {
    const Tokens& rows = tokens<kRows>();
    int64_t offset = query_offset;
    if (query_offsets) offset += query_offsets[b];
    if (rows.shifts) offset += rows.shifts[int64_t{b} * rows.count + row];
    return kRows == Side::kQueries ? row + offset : row - offset;
  }

  // A query's position as users' functions get it: with no shift, and wrapped around to 32 bits.
  JAXFLASH_INLINE int32_t position(int b, int query) const {
    return static_cast<int32_t>(query + query_offset + (query_offsets ? query_offsets[b] : 0));
  }

  // The columns that the window, the offsets and the lengths leave to a row, for any `row >= 0`.
  template <Side kRows>
  JAXFLASH_INLINE Interval interval(int b, int row) const {
    if (row >= tokens<kRows>().length(b)) return {};
    return around<kRows>(b, diagonal<kRows>(b, row));
  }

  // The same for a row that is not padding, and whose diagonal is `center`.
  template <Side kRows>
  JAXFLASH_INLINE Interval around(int b, int64_t center) const {
    const int64_t columns = tokens<opposite(kRows)>().length(b);
    const int64_t left = windows ? smaller<int64_t>(window_left, windows[2 * b]) : window_left;
    const int64_t right =
        windows ? smaller<int64_t>(window_right, windows[2 * b + 1]) : window_right;
    const int64_t before = kRows == Side::kQueries ? left : right;
    const int64_t after = kRows == Side::kQueries ? right : left;
    return {static_cast<int>(clamped<int64_t>(center - before, 0, columns)),
            static_cast<int>(clamped<int64_t>(center + after + 1, 0, columns))};
  }
};

}  // namespace jaxflash
