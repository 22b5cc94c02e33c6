// A strip: as many consecutive rows of a part as a product has columns, one in each lane.
//
// Its matrices have a row for each key, or for each element of a head. So the softmax never crosses
// lanes, and keys and values are used as they lie, whatever the head size.
#pragma once

#include "core/call.h"
#include "cpu/kernel/elements.h"
#include "cpu/kernels.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real>
struct Strip {
  static constexpr int kWidth = kStrip<Real>;

  // The part's first head, the first lane's query, and the number of lanes in use. With a single
  // head, as in the backward pass, these are consecutive tokens.
  TokenRun queries;
  int number;  // in its block
  bool one_head;
  int head_steps[kWidth];   // from `queries.head`
  int query_steps[kWidth];  // from `queries.first`

  // Each lane sees no key outside [begins, ends).
  Integer<Real> begins[kWidth];
  Integer<Real> ends[kWidth];
  Interval reach;   // the hull of the lanes' intervals
  Interval common;  // their intersection, over the lanes that hold a query

  // Set when some interval holds other segments' keys too, so that ids have to be compared.
  bool scattered;
  Integer<Real> segments[kWidth];

  bool sees_keys(int lane) const { return begins[lane] < ends[lane]; }
  int head_of(int lane) const { return queries.head + head_steps[lane]; }
  int query_of(int lane) const { return queries.first + query_steps[lane]; }

  void locate(const Mask& mask, const SegmentIndex& index, const Part& part, int first_row) {
    const int b = part.b;
    queries = {b, part.heads.begin, part.query_of(first_row),
               smaller(kWidth, part.rows() - first_row)};
    number = first_row / kWidth;
    one_head = part.head_count() == 1;
    reach = {};
    common = {0, kMaxAxis};
    scattered = false;
    Segment segment;
    for (int lane = 0; lane < kWidth; ++lane) {
      head_steps[lane] = part.head_of(first_row + lane) - queries.head;
      query_steps[lane] = part.query_of(first_row + lane) - queries.first;
      Interval keys;
      if (lane < queries.count && part.has_query(mask, query_of(lane))) {
        keys = mask.interval<Side::kQueries>(b, query_of(lane));
      }
      if (mask.queries.segments && !keys.empty()) {
        const int32_t id = mask.queries.segment(b, query_of(lane));
        if (id != segment.id) segment = index.find(b, id);
        keys = intersection(keys, segment.keys);
        scattered |= segment.scattered;
      }
      segments[lane] = segment.id;
      begins[lane] = keys.begin;
      ends[lane] = keys.end;
      reach = hull(reach, keys);
      if (lane < queries.count) common = intersection(common, keys);
    }
  }

  // The part of `keys` that needs computing. Empty when all of them are hidden.
  Interval visible(const Mask& mask, Interval keys) const {
    keys = intersection(keys, reach);
    if (keys.empty() || (scattered && !shares_segment(mask, keys))) return {};
    return mask.array.data && !mask_has<true>(mask.array, keys) ? Interval{} : keys;
  }

  // Whether the mask array has the value anywhere among these keys.
  template <bool kValue>
  bool mask_has(const BiasView& array, Interval keys) const {
    const int rows = array.queries > 1 || (array.heads > 1 && !one_head) ? queries.count : 1;
    const int columns = array.keys > 1 ? keys.end - keys.begin : 1;
    const uint8_t* first = corner<uint8_t>(array, keys.begin);
    for (int row = 0; row < rows; ++row) {
      const uint8_t* bytes = first + offset(array, row);
      uint8_t found = 0;
      for (int column = 0; column < columns; ++column) found |= (bytes[column] != 0) == kValue;
      if (found) return true;
    }
    return false;
  }

  // The array's element for the head and the first query of `queries`, and this key.
  template <class Element>
  Element* corner(const BiasView& array, int key) const {
    return array.plane<Element>(queries.b, queries.head) +
           int64_t{queries.first} * array.query_stride() + key * array.key_stride();
  }

  // From the corner to a lane's element.
  int64_t offset(const BiasView& array, int lane) const {
    const int64_t head_stride = array.heads > 1 ? int64_t{array.queries} * array.keys : 0;
    return head_steps[lane] * head_stride + int64_t{query_steps[lane]} * array.query_stride();
  }

 private:
  bool shares_segment(const Mask& mask, Interval keys) const {
    for (int key = keys.begin; key < keys.end; ++key) {
      const int32_t id = mask.keys.segment(queries.b, key);
      int found = 0;
      for (int lane = 0; lane < kWidth; ++lane) found |= same_segment(segments[lane], id);
      if (found) return true;
    }
    return false;
  }
};

// The strips of a block of queries.
template <class Real>
struct Block {
  static constexpr int kMaxStrips = kBlockQueries / kStrip<Real>;

  Strip<Real> strips[kMaxStrips];
  int count;
  Interval reach;

  // The part has at most `kBlockQueries` rows.
  void locate(const Mask& mask, const SegmentIndex& index, const Part& part) {
    count = 0;
    reach = {};
    for (int first = 0; first < part.rows(); first += kStrip<Real>) {
      Strip<Real>& strip = strips[count++];
      strip.locate(mask, index, part, first);
      reach = hull(reach, strip.reach);
    }
  }

  // Calls `use(tile, visible)` for each tile within `keys` that is not wholly hidden, where `tile`
  // is the hull of `visible`, the keys that each strip needs. `mods` are the task's BlockMods.
  // Tiles count from key `origin`, before which the block sees none.
  template <class Use>
  void for_tiles(const Mask& mask, auto& mods, Interval keys, int origin, const Use& use) const {
    keys = intersection(keys, reach);
    if (keys.empty()) return;
    mods.start_block(mask, *this);
    for (int first = keys.begin - (keys.begin - origin) % kTileKeys;
         (first = mods.start_tile(first, keys.end)) < keys.end; first += kTileKeys) {
      Interval tile;
      Interval visible[kMaxStrips];
      for (int s = 0; s < count; ++s) {
        visible[s] = strips[s].visible(mask, {first, first + kTileKeys});
        if (mods.has_mask() && !visible[s].empty()) visible[s] = mods.visible(s, visible[s]);
        tile = hull(tile, visible[s]);
      }
      if (!tile.empty()) use(tile, visible);
    }
  }
};

// For each strip of a block, a matrix with one column a query.
template <class Real>
class StripMatrices {
 public:
  StripMatrices(Scratch& scratch, int rows) : rows_(round_up(rows, kLanes<Real>)) {
    data_ = take_matrix<Real>(scratch, rows, kBlockQueries).data;
  }

  Matrix<Real> operator[](int strip) const {
    return {data_ + ptrdiff_t{strip} * rows_ * kStrip<Real>, kStrip<Real>};
  }

 private:
  Real* data_;
  int rows_;
};

// Replaces each vector `x` in the first `rows` rows of a strip's matrix by `change(x, row, lane)`,
// where `lane` is the vector's first.
template <class Real, class Change>
JAXFLASH_INLINE void update(Matrix<Real> matrix, int rows, const Change& change) {
  for (int row = 0; row < rows; ++row) {
#pragma GCC unroll 8
    for (int lane = 0; lane < kStrip<Real>; lane += kLanes<Real>) {
      store(matrix[row] + lane, change(load(matrix[row] + lane), row, lane));
    }
  }
}

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
