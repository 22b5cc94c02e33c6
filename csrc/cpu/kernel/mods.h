// A task's mask and score functions, applied to its strips.
#pragma once

#include "cpu/functions.h"
#include "cpu/kernel/strip.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real>
class BlockMods {
 public:
  BlockMods(Scratch& scratch, const Functions& functions, bool one_head)
      : has_mask_(functions.has_mask),
        has_score_(functions.has_score),
        mask_(functions.masks[one_head], scratch),
        score_(functions.scores[one_head], scratch),
        classifier_(functions.masks[one_head], functions.first_summary, mask_, scratch) {}

  bool has_mask() const { return has_mask_; }
  bool has_score() const { return has_score_; }

  [[gnu::noinline]] void start_block(const Mask& mask, const Block<Real>& block) {
    if (!has_mask_ && !has_score_) return;
    for (int s = 0; s < block.count; ++s) {
      const Strip<Real>& strip = block.strips[s];
      const int b = strip.queries.b;
      int32_t heads[kWidth], positions[kWidth];
      for (int lane = 0; lane < kWidth; ++lane) {
        // Unused lanes repeat the last, and so change no tile's class.
        const int used = smaller(lane, strip.queries.count - 1);
        heads[lane] = strip.head_of(used);
        positions[lane] = mask.position(b, strip.query_of(used));
      }
      if (has_mask_) mask_.start_strip(s, b, heads, positions);
      if (has_score_) score_.start_strip(s, b, heads, positions);
    }
    if (has_mask_) classifier_.start_block(block.count);
  }

  // Starts the first tile from `first` on that may not be empty, and returns its first key. That is
  // at least `end` if there is none.
  int start_tile(int first, int end) {
    first_key_ = has_mask_ ? classifier_.start_tile(first, end) : first;
    if (has_score_) score_.start_tile(first_key_);
    return first_key_;
  }

  // The hull of those of the tile's `keys` that the mask function shows to some lane.
  [[gnu::noinline]] Interval visible(int s, Interval keys) {
    const TileClass known = classifier_.of_strip(s);
    is_partial_[s] = false;
    if (known != TileClass::kUndecided) return known == TileClass::kFull ? keys : Interval{};

    const Rows sees = mask_.result(s, keys);
    const int32_t* row = static_cast<const int32_t*>(sees.data);
    auto& words = words_[s];
    fill(words[0], kWidth, 0);
    fill(words[1], kWidth, 0);
    for (int key = keys.begin - first_key_; key < keys.end - first_key_;
         ++key, row += sees.stride) {
      for (int lane = 0; lane < kWidth; lane += kLanes<Real>) {
        Vector<Real, int32_t> truths;
        std::memcpy(&truths, row + lane, sizeof truths);
        const Bits is_seen = __builtin_convertvector(truths != 0, Bits);
        store(words[key / 32] + lane, load(words[key / 32] + lane) | (is_seen & bit_of(key)));
      }
    }
    uint64_t by_any = 0, by_all = ~uint64_t{0};
    for (int lane = 0; lane < kWidth; ++lane) {
      const uint64_t seen =
          static_cast<uint32_t>(words[0][lane]) | static_cast<uint64_t>(words[1][lane]) << 32;
      by_any |= seen;
      by_all &= seen;
    }
    if (!by_any) return {};
    keys = {first_key_ + __builtin_ctzll(by_any), first_key_ + 64 - __builtin_clzll(by_any)};
    is_partial_[s] = __builtin_popcountll(by_all) < keys.end - keys.begin;
    return keys;
  }

  // Whether it hides some of the strip's pairs with those keys, and which it shows.
  bool is_partial(int s) const { return has_mask_ && is_partial_[s]; }
  JAXFLASH_INLINE auto sees(int s, int key, int lane) const {
    key -= first_key_;
    return (load(words_[s][key / 32] + lane) & bit_of(key)) != 0;
  }

  [[gnu::noinline]] void apply_score(Matrix<Real> x, int s, Interval keys) {
    copy(score_.scores(), x, keys);
    const Rows logits = score_.result(s, keys);
    update(x, keys.end - keys.begin, [=](Reals score, int row, int lane) {
      // What a bias has hidden stays so.
      return score == kHidden<Real> ? score : load(row_of(logits, row) + lane);
    });
  }

  // From the cotangents of the logits last computed to those of the function's scores.
  [[gnu::noinline]] void differentiate_score(Matrix<Real> dx, int s, Interval keys,
                                             BlockSums& sums) {
    copy(score_.cotangents(), dx, keys);
    const Rows gradients = score_.score_gradient(s, keys, &sums);
    update(dx, keys.end - keys.begin, [=](Reals cotangent, int row, int lane) {
      // A hidden pair's may be NaN.
      return cotangent == Real(0) ? cotangent : load(row_of(gradients, row) + lane);
    });
  }

 private:
  using Reals = Vector<Real>;
  using Bits = Vector<Real, Integer<Real>>;
  static constexpr int kWidth = kStrip<Real>;
  static_assert(kTileKeys == 64);

  static Integer<Real> bit_of(int key) { return static_cast<Integer<Real>>(1u << (key & 31)); }

  static const Real* row_of(Rows rows, int row) {
    return static_cast<const Real*>(rows.data) + row * rows.stride;
  }

  static void copy(void* pairs, Matrix<Real> x, Interval keys) {
    update(Matrix<Real>{static_cast<Real*>(pairs), kWidth}, keys.end - keys.begin,
           [=](Reals, int row, int lane) { return load(x[row] + lane); });
  }

  const bool has_mask_;
  const bool has_score_;
  Interpreter mask_;
  Interpreter score_;
  Classifier classifier_;
  int first_key_ = 0;
  bool is_partial_[Block<Real>::kMaxStrips];
  Integer<Real> words_[Block<Real>::kMaxStrips][2][kWidth];  // a bit for each key that a lane sees
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
