// The score rule and dropout, applied to a strip's dot products with some keys.
#pragma once

#include "core/score_rule.h"
#include "cpu/kernel/mods.h"
#include "cpu/kernel/strip.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real>
struct VectorMath {
  using Reals = Vector<Real>;

  // Each stage stores its results, so none fuses with the next.
  JAXFLASH_INLINE static Reals multiply(Reals x, Real y) { return x * y; }
  JAXFLASH_INLINE static Reals multiply_add(Reals x, auto y, auto z) { return x * y + z; }
  JAXFLASH_INLINE static Reals abs(Reals x) { return magnitude<Real>(x); }
  JAXFLASH_INLINE static Reals tanh(Reals x) { return JAXFLASH_INSTRUCTION_SET::tanh<Real>(x); }
};

template <class Real>
class Logits {
 public:
  Logits(Scratch& scratch, const Attention& attention, BlockMods<Real>& mods)
      : attention_(attention),
        mods_(mods),
        rule_(attention, ScoreConstants<Real>::of(attention.score)),
        by_query_(take_matrix<Real>(scratch, kStrip<Real>, kTileKeys)),
        elements_(take_matrix<Real>(scratch, kTileKeys, kStrip<Real>)),
        slopes_(take_matrix<Real>(scratch, kTileKeys, kStrip<Real>)) {}

  // Turns `x` from dot products into logits, -inf where hidden. Both passes run this very code, so
  // the backward pass meets the logits that made the log-sum-exp, bit for bit.
  [[gnu::noinline]] void compute(Matrix<Real> x, const Strip<Real>& strip, Interval keys) const {
    const Pairs pairs(*this, x, strip, keys);
    rule_(pairs);
    const Mask& mask = attention_.mask;
    const bool reads_mask = mask.array.data && strip.template mask_has<false>(mask.array, keys);
    rule_.hide(mask, {strip.scattered, reads_mask}, pairs);
    if (strip.common.covers(keys)) return;
    pairs.keep([&](int row, int lane) {
      const Integer<Real> key = keys.begin + row;
      return (load(strip.begins + lane) <= key) & (load(strip.ends + lane) > key);
    });
  }

  // Those of the logits last computed, if they are not all 1.
  bool has_slopes() const { return rule_.has_slopes(); }
  Matrix<Real> slopes() const { return slopes_; }

 private:
  using Reals = Vector<Real>;

  // A strip's matrix, as the score rule takes it.
  class Pairs {
   public:
    using Math = VectorMath<Real>;
    static constexpr bool kDefersFactor = false;

    struct Pair {
      int row;
      int lane;  // a vector's first
    };

    JAXFLASH_INLINE Pairs(const Logits& logits, Matrix<Real> x, const Strip<Real>& strip,
                          Interval keys)
        : logits_(logits),
          attention_(logits.attention_),
          x_(x),
          slopes_(logits.slopes_),
          strip_(strip),
          keys_(keys) {
      const int b = strip.queries.b;
      for (int v = 0; v < kStripVectors; ++v) {
        terms_[v] = logits.rule_.template head_terms<Reals>([&](const void* array) {
          return of_lanes(v, [&](int lane) {
            return per_head<Real>(array, attention_.shape, b, strip.head_of(lane), 0);
          });
        });
        if (!logits.rule_.needs_distances()) continue;
        for (int i = 0; i < kLanes<Real> && v * kLanes<Real> + i < strip.queries.count; ++i) {
          const int query = strip.query_of(v * kLanes<Real> + i);
          const int64_t center =
              attention_.mask.template diagonal<Side::kQueries>(b, query) - keys.begin;
          near_centers_[v][i] = center % kFar;
          far_centers_[v][i] = center - center % kFar;
        }
      }
    }

    Real scale() const { return logits_.rule_.scale(strip_.queries.b, strip_.queries.head); }

    JAXFLASH_INLINE void each(auto visit) const {
      update(x_, rows(), [=](Reals x, int row, int lane) {
        visit(x, Pair{row, lane});
        return x;
      });
    }

    // A bias of -inf hides its key, whatever the logit was.
    JAXFLASH_INLINE void each_with_bias(auto visit) const {
      const Score& score = attention_.score;
      with_elements<Real>(score.bias_dtype, score.bias.data,
                          [&]<class Element>(Element*) { read<Element>(score.bias); });
      each([visit, biases = logits_.elements_](Reals& x, Pair pair) {
        const Reals bias = load(biases[pair.row] + pair.lane);
        visit(x, bias);
        x = bias == kHidden<Real> ? bias : x;
      });
    }

    const HeadTerms<Reals>& head_terms(Pair pair) const { return terms_[pair.lane / kLanes<Real>]; }
    Reals distance(Pair pair) const {
      const int v = pair.lane / kLanes<Real>;
      return Real(pair.row) - near_centers_[v] - far_centers_[v];
    }
    void take_slope(Pair pair, Reals slope) const { store(slopes_[pair.row] + pair.lane, slope); }

    bool has_score_mod() const { return logits_.mods_.has_score(); }
    void apply_score_mod() const { logits_.mods_.apply_score(x_, strip_.number, keys_); }

    JAXFLASH_INLINE void keep_by_mask_mod() const {
      const BlockMods<Real>& mods = logits_.mods_;
      if (!mods.is_partial(strip_.number)) return;
      keep([&mods, s = strip_.number, first = keys_.begin](int row, int lane) {
        return mods.sees(s, first + row, lane);
      });
    }

    JAXFLASH_INLINE void keep_by_segments(auto sees) const {
      keep([&](int row, int lane) {
        const Integer<Real> id = attention_.mask.keys.segment(strip_.queries.b, keys_.begin + row);
        return sees(load(strip_.segments + lane), broadcast(id));
      });
    }

    JAXFLASH_INLINE void keep_by_elements(const BiasView& array, auto sees) const {
      read<MaskByte>(array);
      keep([sees, elements = logits_.elements_](int row, int lane) {
        return sees(load(elements[row] + lane));
      });
    }

    JAXFLASH_INLINE void keep(auto sees) const {
      each([sees](Reals& x, Pair pair) {
        x = sees(pair.row, pair.lane) ? x : broadcast(kHidden<Real>);
      });
    }

   private:
    static constexpr int64_t kFar = 1 << 20;

    int rows() const { return keys_.end - keys_.begin; }

    // The strip's vector number `v`, with `value(lane)` in the lanes that hold a query.
    Reals of_lanes(int v, auto value) const {
      Reals found = {};
      for (int i = 0; i < kLanes<Real>; ++i) {
        if (v * kLanes<Real> + i < strip_.queries.count) found[i] = value(v * kLanes<Real> + i);
      }
      return found;
    }

    // Brings an array's elements into `elements_`.
    template <class Element>
    void read(const BiasView& array) const {
      const Matrix<Real> by_query = logits_.by_query_;
      const Element* elements = strip_.template corner<Element>(array, keys_.begin);
      for (int lane = 0; lane < kStrip<Real>; ++lane) {
        int filled = 0;
        if (lane < strip_.queries.count) {
          filled = array.keys > 1 ? rows() : 1;
          read_row(by_query[lane], elements + strip_.offset(array, lane), filled);
        }
        fill(by_query[lane] + filled, kTileKeys - filled, filled ? by_query[lane][0] : 0);
      }
      transpose(logits_.elements_, by_query, kStrip<Real>, rows());
    }

    const Logits& logits_;
    const Attention& attention_;
    const Matrix<Real> x_;
    const Matrix<Real> slopes_;
    const Strip<Real>& strip_;
    const Interval keys_;
    HeadTerms<Reals> terms_[kStripVectors];
    // Counted from the first key, in two exact parts. So a distance is rounded once, wherever the
    // keys begin.
    Reals near_centers_[kStripVectors] = {};
    Reals far_centers_[kStripVectors] = {};
  };

  const Attention& attention_;
  BlockMods<Real>& mods_;
  const ScoreRule<Real> rule_;
  Matrix<Real> by_query_;
  Matrix<Real> elements_;
  Matrix<Real> slopes_;
};

// Dropout's pattern over a strip and the keys from `first_key` on.
template <class Real>
class StripDropout {
 public:
  StripDropout(const Attention& attention, const TokenRun& queries, int first_key)
      : pattern_(attention.dropout.pattern(attention.shape, queries.b, queries.head)),
        first_key_(first_key) {
    for (int lane = 0; lane < kStrip<Real>; ++lane) {
      counters_[lane / kLanes<Real>][lane % kLanes<Real>] =
          pattern_.counter(queries.first + lane, 0);
    }
  }

  // `x` where it is kept, and zero elsewhere.
  JAXFLASH_INLINE Vector<Real> apply(Vector<Real> x, int row, int lane) const {
    const int key = first_key_ + row;
    const auto keeps =
        pattern_.keeps(counters_[lane / kLanes<Real>] + DropoutPattern::offset(0, key), key);
    using Bits = Vector<Real, Integer<Real>>;
    return (Vector<Real>)((Bits)x & __builtin_convertvector(keeps, Bits));
  }

 private:
  DropoutPattern pattern_;
  int first_key_;
  Vector<Real, uint32_t> counters_[kStripVectors] = {};
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
