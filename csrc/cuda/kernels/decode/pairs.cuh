// A worker's scores, as the score rule takes them.
#pragma once

#include "core/score_rule.h"
#include "cuda/kernels/common/elements.cuh"
#include "cuda/kernels/common/mods.cuh"

namespace jaxflash::cuda::decode {

struct Row {
  int query;
  int head;
  Interval keys;

  // `position` is that of the sequence's first query.
  JAXFLASH_DEVICE ModIndices<> indices(int b, int64_t position, int key) const {
    return {b, head, static_cast<int32_t>(position + query), key};
  }
};

struct Pair {
  const Row& row;
  int key;
  bool is_present;  // Otherwise the key may lie outside the problem.
};

template <class Real, class MathType, class Each>
struct Pairs {
  using Math = MathType;
  static constexpr bool kDefersFactor = false;

  const Attention& attention;
  const ScoreRule<Real>& rule;
  int b;
  int64_t position;  // of the sequence's first query
  Each each;

  // Every step has applied it, since most skip the rule.
  JAXFLASH_DEVICE static Real scale() { return 1; }

  JAXFLASH_DEVICE void each_with_bias(auto visit) const {
    with_element<Real>(attention.score.bias_dtype, [&]<class Element>(Element) {
      each([&](Real& x, Pair pair) {
        visit(x, to_real<Real>(at<Element>(attention.score.bias, pair)));
      });
    });
  }

  JAXFLASH_DEVICE HeadTerms<Real> head_terms(Pair pair) const {
    return rule.head_terms(b, pair.row.head);
  }
  JAXFLASH_DEVICE Real distance(Pair pair) const {
    return static_cast<Real>(pair.key - pair.row.query - position);
  }
  JAXFLASH_DEVICE void take_slope(Pair, Real) const {}

  template <int kCost>
  JAXFLASH_DEVICE void update_by_indices(auto update) const {
    const auto with_indices = [&](auto visit) {
      each([&](Real& x, Pair pair) { visit(x, pair.row.indices(b, position, pair.key)); });
    };
    update_few<kCost, Real, ModIndices<>>(with_indices, update);
  }

  JAXFLASH_DEVICE static bool has_score_mod() { return true; }
  JAXFLASH_DEVICE void apply_score_mod() const
    requires kHasScoreMod
  {
    update_by_indices<JAXFLASH_SCORE_COST>(
        [&](Real x, ModIndices<> indices) { return score_mod(attention.score, indices, x); });
  }

  JAXFLASH_DEVICE void keep_by_mask_mod() const
    requires kHasMaskMod
  {
    update_by_indices<JAXFLASH_MASK_COST>([&](Real x, ModIndices<> indices) {
      return mask_mod(attention.mask, indices) ? x : -Real{INFINITY};
    });
  }

  // Calls with segments never come here.
  JAXFLASH_DEVICE void keep_by_segments(auto) const { __trap(); }

  JAXFLASH_DEVICE void keep_by_elements(const BiasView& array, auto sees) const {
    each([&](Real& x, Pair pair) {
      if (!sees(at<uint8_t>(array, pair))) x = -INFINITY;
    });
  }

  template <class Element>
  JAXFLASH_DEVICE Element at(const BiasView& array, Pair pair) const {
    const int key = pair.is_present ? pair.key : 0;
    const int64_t offset =
        int64_t{pair.row.query} * array.query_stride() + key * array.key_stride();
    return array.plane<const Element>(b, pair.row.head)[offset];
  }
};

}  // namespace jaxflash::cuda::decode
