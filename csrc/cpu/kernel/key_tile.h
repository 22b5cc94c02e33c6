// The keys and values of a tile, in the real type, from contiguous arrays or from pages.
#pragma once

#include "core/call.h"
#include "cpu/kernel/strip.h"
#include "cpu/kernels.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real>
class KeyTile {
 public:
  // `pages` is null unless the call's key and value are caches.
  KeyTile(Scratch& scratch, const Attention& attention, const Pages* pages = nullptr)
      : keys(take_matrix<Real>(scratch, kTileKeys, attention.shape.head_size)),
        values(attention.is_latent()
                   ? keys
                   : take_matrix<Real>(scratch, kTileKeys, attention.shape.value_size)),
        pages_(pages) {}

  void read(const Attention& attention, int b, int head, Interval tile) {
    const int count = tile.end - tile.begin;
    const int known = smaller(count + kAhead, attention.mask.keys.length(b) - tile.begin);
    for (int row = 0; row < count + kAhead; ++row) {
      slots_[row] = row < known ? slot_of(attention, b, tile.begin + row) : kNowhere;
    }
    const int key_head = attention.shape.key_head_of(head);
    const auto read_both = [&]<class Element>(Element*) {
      read_rows<Element>(keys, attention.key, key_head, count);
      if (!attention.is_latent()) read_rows<Element>(values, attention.value, key_head, count);
    };
    if (attention.key_dtype == DType::kFloat8) {
      read_both(static_cast<Float8*>(nullptr));
    } else {
      with_elements<Real>(attention.key_dtype, nullptr, read_both);
    }
    // Only with segments do several sequences share a tile. Invariance also keeps a sequence's own
    // hidden keys out.
    if (attention.mask.keys.segments || attention.is_invariant) {
      spoiled_ = clear_spoiled_rows(keys, count);
      if (!attention.is_latent()) spoiled_ |= clear_spoiled_rows(values, count);
    }
  }

  // Hides the keys that no page holds. `logits` has a row for each key from `first_row` on.
  void hide_missing(Matrix<Real> logits, int first_row, int count) const {
    if (!pages_) return;
    for (int row = 0; row < count; ++row) {
      if (slots_[first_row + row] == kNowhere) fill(logits[row], kStrip<Real>, kHidden<Real>);
    }
  }

  // Gives NaN to the queries that see a key or a value that was not finite, and was read as zeros.
  void show_spoiled(Matrix<Real> logits, int first_row, int count) const {
    if (!spoiled_) return;
    update(logits, count, [&](Vector<Real> logit, int row, int) {
      if (!(spoiled_ >> (first_row + row) & 1)) return logit;
      return logit == kHidden<Real> ? logit : broadcast<Real>(NAN);
    });
  }

  Matrix<Real> keys;
  Matrix<Real> values;  // of a latent cache, the same matrix

 private:
  // One head's rows lie too far apart for the processor to foresee, so they are fetched this many
  // rows early.
  static constexpr int kAhead = 16;
  static constexpr int kCacheLine = 64;
  static constexpr int64_t kNowhere = -1;

  // Where a key lies among all of the array's tokens, or `kNowhere` if it must not be read.
  int64_t slot_of(const Attention& attention, int b, int key) const {
    if (pages_) {
      const int64_t page = pages_->page_of(b, key);
      return page < 0 ? kNowhere : page * pages_->size() + pages_->row_of(key);
    }
    const Tokens& tokens = attention.mask.keys;
    return tokens.segments && tokens.segment(b, key) < 0 ? kNowhere
                                                         : int64_t{b} * tokens.count + key;
  }

  // Columns past the array's width are zero, and so are the rows of keys that lie nowhere.
  template <class Element>
  void read_rows(Matrix<Real> result, TokenArray array, int head, int count) const {
    const Element* first = array.at<Element>(0, 0, head);
    for (int row = 0; row < count; ++row) {
      if (const int64_t later = slots_[row + kAhead]; later != kNowhere) {
        for (int index = 0; index < array.width; index += kCacheLine / sizeof(Element)) {
          __builtin_prefetch(first + later * array.token_stride() + index, 0, 2);
        }
      }
      const int width = slots_[row] == kNowhere ? 0 : array.width;
      if (width) read_row(result[row], first + slots_[row] * array.token_stride(), width);
      fill(result[row] + width, result.stride - width, 0);
    }
  }

  static_assert(kTileKeys <= 64);

  const Pages* pages_;
  uint64_t spoiled_ = 0;               // a bit for each key
  int64_t slots_[kTileKeys + kAhead];  // of the tile's keys, and of those that follow
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
