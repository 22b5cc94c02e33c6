// What the prepasses learn about masks and sequences, and how kernels read it.
#pragma once

#include "core/mask.h"
#include "core/pages.h"
#include "core/score_rule.h"
#include "cuda/kernels/common/modes.h"

namespace jaxflash::cuda {

// The columns of a row's own segment.
struct alignas(16) SegmentSpan {
  Interval columns;  // from the first to the last
  int has_holes;     // whether other segments lie in between
};

// The mask prepass sums up segment ids in runs of this length, and a mask array in such squares.
inline constexpr int kMaskBlock = 64;

struct alignas(8) IdRange {
  int32_t lowest;
  int32_t highest;
};

// The mask block that holds `index`, or the last of `count`.
JAXFLASH_INLINE int mask_block_of(int index, int count) {
  return smaller(index / kMaskBlock, count - 1);
}

inline int64_t mask_block_count(const BiasView& array) {
  return int64_t{array.batch} * array.heads * ceil_div(array.queries, kMaskBlock) *
         ceil_div(array.keys, kMaskBlock);
}

// Bits: a tile with only the first is full, one without it is empty.
enum Coverage : uint8_t { kSomeVisible = 1, kSomeHidden = 2 };

struct RowSpan {
  Interval columns;        // the row sees nothing outside these
  bool has_holes = false;  // whether segment ids must still be compared inside them
  int origin = 0;          // the first column of its segment
};

// Where a sequence's queries and results lie: `count` tokens from `first`, in entry `batch`.
struct StoredRows {
  int batch;
  int first;
  int count;
};

struct alignas(8) RaggedTile {
  int b;
  int row;
};

// Persistent kernels take their items from counters: one for each main kernel of a run, in two
// runs, and then whether the second is needed.
inline constexpr int kRunCounters = 4;
inline constexpr int kCounters = 2 * kRunCounters + 1;

// The least interval around some others, in a form that starts from zeros and grows by maxima.
struct alignas(8) Hull {
  int before_limit;  // from its begin to kMaxAxis
  int end;

  JAXFLASH_INLINE Interval interval() const { return {kMaxAxis - before_limit, end}; }
};

// What a mask function does to square blocks of pairs. A "strip" is a block's worth of one
// sequence's queries.
struct ModBlocks {
  uint8_t* coverage = nullptr;  // [strips, heads, width]
  Hull* query_hulls = nullptr;  // [strips]: the keys that some head sees
  Hull* key_hulls = nullptr;    // [B, width]: likewise the queries
  int shift = 0;                // a block's side is 2^shift
  int heads = 0;                // 1 or N
  int height = 0;               // a sequence's strips, unless the batch is ragged
  int width = 0;
  int strips = 0;
};

struct Plan {
  SegmentSpan* query_spans = nullptr;  // [B,T], with segment ids
  SegmentSpan* key_spans = nullptr;    // [B,S], with segment ids, in the backward pass
  IdRange* query_ids = nullptr;        // [B, query mask blocks], with segment ids
  IdRange* key_ids = nullptr;          // [B, key mask blocks], with segment ids
  uint8_t* mask_blocks = nullptr;      // Coverage [planes, query mask blocks, key mask blocks]
  // Whether the backward pass sets a hidden pair's p and ds to zero, rather than trust that they
  // come out so. They do unless the query's statistics or the pair's dp are not finite.
  bool zeroes_hidden_pairs = false;

  Pages pages;                            // with no tables for contiguous keys
  int split_queries = 0;                  // sequences with no more are decode/'s
  const int32_t* query_starts = nullptr;  // [B+1], rising, in a ragged batch
  const int32_t* key_starts = nullptr;    // [B], in a ragged batch whose keys lie end to end
  RaggedTile* ragged_tiles = nullptr;     // the other sequences' tiles, in a ragged batch
  int* ragged_count = nullptr;

  ModBlocks mod_blocks;

  JAXFLASH_INLINE int first_strip(int b) const {
    return query_starts ? (query_starts[b] >> mod_blocks.shift) + b : b * mod_blocks.height;
  }

  JAXFLASH_INLINE StoredRows rows_of(const Mask& mask, int b) const {
    if (!query_starts) return {b, 0, mask.queries.count};
    return {0, query_starts[b], mask.queries.length(b)};
  }

  // Where a sequence's keys start among all of the array's, if they are not paged.
  JAXFLASH_INLINE int64_t first_key(const Mask& mask, int b) const {
    return key_starts ? key_starts[b] : int64_t{b} * mask.keys.count;
  }

  // Which of the whole array's tokens holds a key, paged or not, or -1 if it has no page.
  JAXFLASH_INLINE int64_t token_of(const Mask& mask, int b, int key) const {
    if (!pages.tables) return first_key(mask, b) + key;
    const int page = pages.page_of(b, key);
    return page < 0 ? -1 : pages.token_of(page, key);
  }

  // Whether a page is missing among these keys, of which there must be some.
  JAXFLASH_INLINE bool lacks_pages(int b, Interval keys) const {
    bool lacks = false;
    for (int key = keys.begin - pages.row_of(keys.begin); key < keys.end; key += pages.size()) {
      lacks |= pages.page_of(b, key) < 0;
    }
    return lacks;
  }

  // Every rule but the mask array and the mask function, for any `row >= 0`. With `kUsesHulls`, the
  // function narrows it to whole blocks.
  template <Side kRows, bool kUsesHulls = kHasMaskMod>
  JAXFLASH_INLINE RowSpan span(const Mask& mask, int b, int row) const {
    Interval columns = mask.interval<kRows>(b, row);
    if (kUsesHulls && !columns.empty()) {
      const Hull* hulls = kRows == Side::kQueries
                              ? mod_blocks.query_hulls + first_strip(b)
                              : mod_blocks.key_hulls + int64_t{b} * mod_blocks.width;
      columns = intersection(columns, hulls[row >> mod_blocks.shift].interval());
      if (columns.empty()) return {};
    }
    const SegmentSpan* spans = kRows == Side::kQueries ? query_spans : key_spans;
    if (!spans || columns.empty()) return {columns};
    const SegmentSpan segment = spans[int64_t{b} * mask.tokens<kRows>().count + row];
    return {intersection(columns, segment.columns), segment.has_holes != 0, segment.columns.begin};
  }

  // What the mask array does to a tile, erring towards partial. Needs a mask array, and
  // intervals that begin inside the problem; they may end outside it.
  JAXFLASH_INLINE int coverage(const BiasView& array, int b, int head, Interval queries,
                               Interval keys) const {
    const int height = ceil_div(array.queries, kMaskBlock);
    const int width = ceil_div(array.keys, kMaskBlock);
    const uint8_t* plane = mask_blocks + array.plane_index(b, head) * height * width;
    int found = 0;
    JAXFLASH_ROLLED
    for (int y = mask_block_of(queries.begin, height); y <= mask_block_of(queries.end - 1, height);
         ++y) {
      JAXFLASH_ROLLED
      for (int x = mask_block_of(keys.begin, width); x <= mask_block_of(keys.end - 1, width); ++x) {
        found |= plane[int64_t{y} * width + x];
      }
    }
    return found;
  }

  // What the mask function does to a tile, likewise.
  JAXFLASH_INLINE int mod_coverage(const Mask& mask, int b, int head, Interval queries,
                                   Interval keys) const {
    const int shift = mod_blocks.shift, heads = mod_blocks.heads, width = mod_blocks.width;
    const int last_y = (smaller(queries.end, rows_of(mask, b).count) - 1) >> shift;
    const int last_x = smaller((keys.end - 1) >> shift, width - 1);
    const uint8_t* plane =
        mod_blocks.coverage + (int64_t{first_strip(b)} * heads + (heads > 1 ? head : 0)) * width;
    const auto at = [&](int y, int x) {
      return plane[int64_t{smaller(y, last_y)} * heads * width + smaller(x, last_x)];
    };
    int found = 0;
    JAXFLASH_ROLLED
    for (int y = queries.begin >> shift; y <= last_y; y += 2) {
      JAXFLASH_ROLLED
      for (int x = keys.begin >> shift; x <= last_x; x += 2) {  // Four loads wait together.
        found |= at(y, x) | at(y, x + 1) | at(y + 1, x) | at(y + 1, x + 1);
      }
    }
    return found;
  }

  // What segment ids do to a tile, likewise.
  JAXFLASH_INLINE int segment_coverage(const Mask& mask, int b, Interval queries,
                                       Interval keys) const {
    const IdRange x = id_range(query_ids, mask.queries.count, b, queries);
    const IdRange y = id_range(key_ids, mask.keys.count, b, keys);
    if (larger(larger(x.lowest, y.lowest), 0) > smaller(x.highest, y.highest)) return kSomeHidden;
    const bool one_segment = x.lowest == x.highest && y.lowest == y.highest;
    return one_segment ? kSomeVisible : kSomeVisible | kSomeHidden;
  }

 private:
  JAXFLASH_INLINE static IdRange id_range(const IdRange* ranges, int tokens, int b, Interval run) {
    const int count = ceil_div(tokens, kMaskBlock);
    IdRange found{INT32_MAX, INT32_MIN};
    JAXFLASH_ROLLED
    for (int i = mask_block_of(run.begin, count); i <= mask_block_of(run.end - 1, count); ++i) {
      const IdRange range = ranges[int64_t{b} * count + i];
      found = {smaller(found.lowest, range.lowest), larger(found.highest, range.highest)};
    }
    return found;
  }
};

}  // namespace jaxflash::cuda
