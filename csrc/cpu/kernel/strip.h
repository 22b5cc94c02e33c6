// A strip: as many consecutive queries of one head as a product has columns, one in each lane.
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

  TokenRun queries;

  // Each lane sees no key outside [begins, ends).
  Integer<Real> begins[kWidth];
  Integer<Real> ends[kWidth];
  Interval reach;   // the hull of the lanes' intervals
  Interval common;  // their intersection, over the lanes that hold a query

  // Set when some interval holds other segments' keys too, so that ids have to be compared.
  bool scattered;
  Integer<Real> segments[kWidth];

  bool sees_keys(int lane) const { return begins[lane] < ends[lane]; }

  void locate(const Mask& mask, const SegmentIndex& index, TokenRun run) {
    queries = run;
    reach = {};
    common = {0, kMaxAxis};
    scattered = false;
    Segment segment;
    for (int lane = 0; lane < kWidth; ++lane) {
      Interval keys = mask.interval<Side::kQueries>(run.b, run.first + lane);
      if (mask.queries.segments && !keys.empty()) {
        const int32_t id = mask.queries.segment(run.b, run.first + lane);
        if (id != segment.id) segment = index.find(run.b, id);
        keys = intersection(keys, segment.keys);
        scattered |= segment.scattered;
      }
      segments[lane] = segment.id;
      begins[lane] = keys.begin;
      ends[lane] = keys.end;
      reach = hull(reach, keys);
      if (lane < run.count) common = intersection(common, keys);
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
  bool mask_has(const PairArray& array, Interval keys) const {
    const int rows = array.queries > 1 ? queries.count : 1;
    const int columns = array.keys > 1 ? keys.end - keys.begin : 1;
    const uint8_t* bytes = corner<uint8_t>(array, keys.begin);
    for (int row = 0; row < rows; ++row, bytes += array.query_stride()) {
      uint8_t found = 0;
      for (int column = 0; column < columns; ++column) found |= (bytes[column] != 0) == kValue;
      if (found) return true;
    }
    return false;
  }

  // The array's element for the first query and this key.
  template <class Element>
  Element* corner(const PairArray& array, int key) const {
    return array.plane<Element>(queries.b, queries.head) +
           int64_t{queries.first} * array.query_stride() + key * array.key_stride();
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

  // Takes as many of `queries` as fit, from the front.
  void locate(const Mask& mask, const SegmentIndex& index, int b, int head, Interval queries) {
    count = 0;
    reach = {};
    for (int first = queries.begin; first < queries.end && count < kMaxStrips;
         first += kStrip<Real>) {
      Strip<Real>& strip = strips[count++];
      strip.locate(mask, index, {b, head, first, smaller(kStrip<Real>, queries.end - first)});
      reach = hull(reach, strip.reach);
    }
  }

  // Calls `use(tile, visible)` for each tile within `keys` that is not wholly hidden, where `tile`
  // is the hull of `visible`, the keys that each strip needs.
  template <class Use>
  void for_tiles(const Mask& mask, Interval keys, const Use& use) const {
    keys = intersection(keys, reach);
    for (int first = keys.begin / kTileKeys * kTileKeys; first < keys.end; first += kTileKeys) {
      Interval tile;
      Interval visible[kMaxStrips];
      for (int s = 0; s < count; ++s) {
        visible[s] = strips[s].visible(mask, {first, first + kTileKeys});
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

// The keys and values of a tile, in the real type.
template <class Real>
struct KeyTile {
  KeyTile(Scratch& scratch, const Shape& shape)
      : keys(take_matrix<Real>(scratch, kTileKeys, shape.head_size)),
        values(take_matrix<Real>(scratch, kTileKeys, shape.value_size)) {}

  void read(const Attention& attention, int b, int head, Interval tile) {
    const TokenRun run{b, attention.shape.key_head_of(head), tile.begin, tile.end - tile.begin};
    const Tokens& tokens = attention.mask.keys;
    const auto is_live = [&](int row) {
      return !tokens.segments || tokens.segment(b, tile.begin + row) >= 0;
    };
    read_tokens(keys, attention.dtype, attention.key, run, is_live);
    read_tokens(values, attention.dtype, attention.value, run, is_live);
  }

  Matrix<Real> keys;
  Matrix<Real> values;
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
