// A consumer warp of Hopper's backward kernel, for either side.
//
// A block owns 128 rows: keys, for the key's and the value's gradients, or queries, for the
// query's. Each step brings a tile of the other side, and the two sides run the same products:
//
//                  rows   row_values   columns   column_values
//   keys' side     k      v            q         do
//   queries' side  q      do           k         v
//
//   p = softmax(rows columns^T)          row gradient += ds columns
//   dp = row_values column_values^T      value gradient += p column_values
//
// Given a query accumulator, the keys' side also adds ds^T k to it. That sums over both warpgroups'
// keys, so ds goes through shared memory. Each group takes half of the product, a step late, by
// when the other's ds is there.
#pragma once

#include "cuda/kernels/sm90/backward_storage.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/gradients.cuh"

namespace jaxflash::cuda::sm90 {

template <class Config>
class BackwardConsumer {
  using Kernel = Backward<Config>;
  using Element = typename Config::Element;
  using Scores = typename Kernel::Scores;
  using PackedScores = typename Kernel::PackedScores;
  using Exchange = typename Kernel::Exchange;
  static constexpr Side kSide = Kernel::kSide;
  static constexpr int kColumns = Kernel::kColumns;
  static constexpr unsigned kOptions = Config::kOptions;
  static constexpr bool kGeneral = Config::kGeneral;
  static constexpr bool kOwnsKeys = Kernel::kOwnsKeys;
  static constexpr bool kRowGradient = Kernel::kRowGradient;
  static constexpr bool kValueGradient = Kernel::kValueGradient;
  static constexpr bool kCanFuse = Kernel::kCanFuse;

 public:
  JAXFLASH_DEVICE BackwardConsumer(const BackwardParameters& parameters,
                                   typename Kernel::Shared& shared, int warp)
      : parameters_(parameters),
        attention_(parameters.call.attention),
        shared_(shared),
        warp_(warp),
        group_(warp / kGroupWarps),
        fused_(kCanFuse && parameters.call.query_accumulator),
        ping_pong_(group_, Config::kPingPong) {
    clear(row_gradient_);
    clear(value_gradient_);
  }

  JAXFLASH_DEVICE void run() {
    for (;; ++step_) {
      if (first_) {
        if (shared_.steps.wait(step_) & Step::kStop) break;
        begin_item();
      }
      PackedScores weights;
      PackedScores score_gradients;
      const bool last = find_weights(weights, score_gradients) & Step::kLast;
      if (last) {
        if constexpr (kRowGradient) shared_.row_value_pipeline.consumer_release(item_);
        if (!fused_) shared_.row_pipeline.consumer_release(item_);
      }
      add_to_gradients(weights, score_gradients, last);
      first_ = last;
      if (last) end_item();
    }
    Kernel::Epilogue::drain();
  }

 private:
  JAXFLASH_DEVICE void begin_item() {
    spans_ = shared_.steps.spans_of(attention_.mask, parameters_.plan, step_, warp_);
    if constexpr (!kOwnsKeys) {
      const TileCoord item = coord();
      row_statistics_.load(parameters_.call, parameters_.delta, item, item.row + row_in_warp(0), 8);
    }
    shared_.row_pipeline.consumer_wait(item_);
    if constexpr (kRowGradient) shared_.row_value_pipeline.consumer_wait(item_);
    shared_.column_pipeline.consumer_wait(step_);
    __syncwarp();
  }

  // Gives the step's flags, its p after dropout, and its ds.
  JAXFLASH_DEVICE int find_weights(PackedScores& weights, PackedScores& score_gradients) {
    const auto& table = shared_.statistics[stage()];
    Scores scores;
    Scores cotangents;
    int flags;
    if constexpr (kOwnsKeys) {
      flags = start_products(scores, cotangents, table.template beginning<0>(),
                             table.template beginning<1>());
    } else {
      flags = start_products(scores, cotangents, nullptr, nullptr);
      if (first_) row_statistics_.settle();
    }
    const TileCoord tile = coord();
    const auto statistics = [&] {
      if constexpr (kOwnsKeys) {
        return typename Kernel::Table::View{table, flags, parameters_.call, tile};
      } else {
        return RowStatistics{row_statistics_, parameters_.call, tile};
      }
    }();
    const Plan& plan = parameters_.plan;
    FragmentBits<kColumns> visible;
    if (flags & Step::kPartial) {
      visible = shared_.steps.visible(attention_.mask, plan, spans_, step_, flags, warp_);
    }
    const auto hide = [&](Scores& fragment, float filler) {
      if (flags & Step::kPartial) visible.fill_others(fragment, filler);
    };
    differentiate_products(tile, statistics, hide, scores, cotangents);
    if constexpr (kValueGradient) weights.assign(scores);
    if constexpr (kRowGradient) score_gradients.assign(cotangents);
    if (!kGeneral && __builtin_expect(flags & Step::kPartial && plan.zeroes_hidden_pairs, false)) {
      // Worked out again, since the usual path has no registers to keep it.
      const auto bits = visible_in<kSide, kColumns, kOptions == kMaskArray, false>(
          attention_.mask, plan, spans_, afresh(coord()), flags);
      const auto is_visible = [&](int half, int slot) { return bits.has(half, slot); };
      if constexpr (kValueGradient) weights.keep_only(is_visible);
      if constexpr (kRowGradient) score_gradients.keep_only(is_visible);
    }
    return flags;
  }

  JAXFLASH_DEVICE int start_products(Scores& scores, Scores& cotangents, auto begin_scores,
                                     auto begin_cotangents) {
    const int flags = shared_.steps.flags_of(step_);
    const int own_row = group() * kGroupRows;
    ping_pong_.wait();
    start_dot_products<Element>(scores, rows(), own_row, shared_.columns[stage()], begin_scores);
    if constexpr (kRowGradient) {
      start_dot_products<Element>(cotangents, shared_.row_values, own_row,
                                  shared_.column_values[stage()], begin_cotangents);
    }
    ping_pong_.arrive();
    return in_uniform_register(flags);
  }

  // Turns the two products, which are on their way, into p after dropout and ds.
  JAXFLASH_DEVICE void differentiate_products(const TileCoord& coord, const auto& statistics,
                                              auto hide, Scores& scores, Scores& cotangents) {
    const Scalars& scalars = parameters_.scalars;
    if constexpr (kGeneral) {
      const auto terms = with_bias(LogitTerms::of<kSide>(attention_, scalars, coord));
      finish_products<0>(scores);
      if constexpr (kRowGradient) pin(cotangents);
      differentiate<Element, kSide, kRowGradient, kValueGradient>(
          parameters_.call, parameters_.plan, scalars, coord, terms, statistics, hide, scores,
          cotangents);
    } else if constexpr (kOptions == kSoftcap) {
      finish_products<1>(scores);
      const float factor =
          make_logits<Element, kSide, kOptions>(attention_, scalars, {}, coord, scores);
      finish_products<0>(cotangents);
      cotangents.each([&](float& x, int half, int slot) {
        x = (x - statistics.delta(half, slot)) *
            ScoreRule<float>::softcap_slope<FastMath>(scores(half, slot));
      });
      hide(scores, -INFINITY);
      restore_probabilities(scores, factor, statistics);
      cotangents.each([&](float& x, int half, int slot) { x *= scores(half, slot); });
    } else if constexpr (kOptions == kDropout) {
      auto kept = FragmentDropout<kSide>(attention_, coord).template bits<kColumns>();
      for (uint32_t& half : kept.halves) pin_register(half);  // The hash runs under the products.
      finish_products<1>(scores);
      hide(scores, -INFINITY);
      restore_probabilities(scores, scalars.scale, statistics);
      finish_products<0>(cotangents);
      cotangents.each([&](float& x, int half, int slot) {
        x *= kept.has(half, slot) ? scalars.keep_factor : 0.0f;
        x = scores(half, slot) * (x - statistics.delta(half, slot));
      });
      kept.fill_others(scores, 0.0f);
    } else {
      const auto terms = with_bias(kept_terms(coord));
      finish_products<kRowGradient>(scores);
      Scores mod_scores;
      const float factor = make_logits<Element, kSide, kOptions>(
          attention_, scalars, terms, coord, scores, IgnoreSlope{}, &mod_scores);
      hide(scores, -INFINITY);
      restore_probabilities(scores, factor, statistics);
      if constexpr (kRowGradient) {
        finish_products<0>(cotangents);
        cotangents.each([&](float& x, int half, int slot) {
          x = scores(half, slot) * (x - statistics.delta(half, slot));
        });
      }
      if constexpr (kOptions == kScoreMod) {
        if (parameters_.plan.zeroes_hidden_pairs) hide(cotangents, 0.0f);
        differentiate_score_mod<kSide>(parameters_.call, coord, terms.loads, mod_scores,
                                       cotangents);
      } else if constexpr (kOptions == kBias) {
        const BiasView& gradient = parameters_.call.bias_gradient;
        if (!gradient.data) return;
        if (parameters_.plan.zeroes_hidden_pairs) hide(cotangents, 0.0f);
        BiasTile<float, kSide, kColumns>(gradient, coord).add(cotangents);
      }
    }
  }

  JAXFLASH_DEVICE auto with_bias(const LogitTerms& terms) const {
    if constexpr (Config::kStagesBias) {
      return TermsWithBias(terms, parameters_.bias.serves<Config>(), [this](auto visit) {
        shared_.bias.read(parameters_.bias, warp_, step_, visit);
      });
    } else {
      return terms;
    }
  }

  // Not for the general kernel, which has no registers to keep them.
  JAXFLASH_DEVICE const LogitTerms& kept_terms(const TileCoord& coord) {
    if (first_ || coord.head != terms_head_) {
      terms_ = LogitTerms::of<kSide, kOptions>(attention_, parameters_.scalars, coord);
      terms_head_ = coord.head;
    }
    return terms_;
  }

  JAXFLASH_DEVICE void add_to_gradients(PackedScores& weights, PackedScores& score_gradients,
                                        bool last) {
    const auto start = [&] {
      ping_pong_.wait();
      if constexpr (kValueGradient) {
        start_weighted_sum(value_gradient_, !first_, weights, shared_.column_values[stage()]);
      }
      if constexpr (kRowGradient) {
        start_weighted_sum(row_gradient_, !first_, score_gradients, shared_.columns[stage()]);
      }
      ping_pong_.arrive();
    };
    const auto finish = [&] {
      if (!last) shared_.column_pipeline.consumer_wait(step_ + 1);
      if constexpr (kValueGradient) finish_products<0>(value_gradient_, weights);
      if constexpr (kRowGradient) finish_products<0>(row_gradient_, score_gradients);
      shared_.column_pipeline.consumer_release(step_);
    };
    if constexpr (kCanFuse) {
      pin(weights);
      pin(score_gradients);
      exchange_around(start, finish, score_gradients);
    } else {
      start();
      finish();
    }
  }

  // Shares this step's ds, and computes the previous step's patch of the query's gradient.
  JAXFLASH_DEVICE void exchange_around(auto start, auto finish,
                                       const PackedScores& score_gradients) {
    Exchange& exchange = shared_.exchange;
    const unsigned use = step_ + item_;
    const auto share = [&] {
      shared_.score_gradients[step_ % 2].store(score_gradients, warp_ * kWarpRows);
      exchange.acquire(group_, use);
    };
    if constexpr (Config::kPatchFollows) {
      start();
      if (fused_) {
        if (!first_) exchange.await_step(step_ - 1);
        share();
      }
      finish();
      if (fused_ && !first_) {
        typename Exchange::Patch patch;
        exchange.start_patch(patch, shared_.score_gradients, rows(), group(), step_ - 1);
        finish_products<0>(patch);
        exchange.put(patch, shared_.epilogues, warp_);
      }
      if (fused_) exchange.hand_over(group_, use);
    } else {
      if (fused_ && !first_) {
        typename Exchange::Patch patch;
        exchange.await_step(step_ - 1);
        exchange.start_patch(patch, shared_.score_gradients, rows(), group(), step_ - 1);
        share();
        start();
        finish_products<2>(patch);
        exchange.put(patch, shared_.epilogues, warp_);
      } else {
        start();
        if (fused_) share();
      }
      if (fused_) exchange.hand_over(group_, use);
      finish();
    }
  }

  // Gradients leave while the other group catches up, and while a single stage gets new keys.
  JAXFLASH_DEVICE void end_item() {
    const TileCoord item = coord();
    if constexpr (kValueGradient) {
      write(value_gradient_, kOptions & kDropout ? parameters_.scalars.keep_factor : 1.0f,
            parameters_.value_gradient, item);
    }
    if constexpr (Config::kPatchFollows) add_last_patch();
    if constexpr (kRowGradient) write_row_gradient(item);
    if constexpr (kCanFuse && !Config::kPatchFollows) add_last_patch();
    ++item_;
    __syncwarp();
  }

  JAXFLASH_DEVICE void add_last_patch() {
    if (!fused_) return;
    Exchange& exchange = shared_.exchange;
    const unsigned use = step_ + item_ + 1;
    typename Exchange::Patch patch;
    exchange.await_step(step_);
    exchange.start_patch(patch, shared_.score_gradients, rows(), group(), step_);
    exchange.acquire(group_, use);
    finish_products<0>(patch);
    shared_.row_pipeline.consumer_release(item_);
    exchange.put(patch, shared_.epilogues, warp_);
    exchange.hand_over(group_, use);
  }

  JAXFLASH_DEVICE void write_row_gradient(const TileCoord& item) {
    const Scalars& scalars = parameters_.scalars;
    if (parameters_.row_gradient.array.data) {
      write(row_gradient_, kGeneral ? scalars.scale_of(attention_.score, item.b) : scalars.scale,
            parameters_.row_gradient, item);
    }
    if constexpr (kGeneral && !kOwnsKeys) {
      const BackwardCall& call = parameters_.call;
      if (call.scale_gradient) write_scale_gradient<Element>(call, item, row_gradient_);
    }
  }

  JAXFLASH_DEVICE void write(const auto& gradient, float factor, const Destination& destination,
                             const TileCoord& item) {
    const int head = kOwnsKeys ? item.head / parameters_.schedule.query_heads : item.head;
    const StoredRows stored{item.b, 0, attention_.mask.template tokens<kSide>().count};
    if constexpr (kCanFuse) {  // The epilogue buffer is the dQ store warp's.
      store_rows<Element>(gradient, {factor, factor}, destination.array, stored, head, item.row);
    } else {
      auto& epilogue = shared_.epilogues[warp_];
      epilogue.drain();
      send_rows<Element>(epilogue, gradient, {factor, factor}, destination, stored, head, item.row);
    }
  }

  // With no registers to spare, the compiler must not keep the descriptors that follow from it.
  JAXFLASH_DEVICE int group() const {
    int group = group_;
    if constexpr (Config::kPatchFollows) asm volatile("" : "+r"(group));
    return group;
  }

  JAXFLASH_DEVICE unsigned stage() const { return step_ % Kernel::kStages; }
  JAXFLASH_DEVICE TileCoord coord() const { return shared_.steps.coord_of(step_, warp_); }
  JAXFLASH_DEVICE const typename Kernel::RowTile& rows() const {
    return shared_.rows[item_ % Kernel::kRowStages];
  }

  const BackwardParameters& parameters_;
  const Attention& attention_;
  typename Kernel::Shared& shared_;
  const int warp_;
  const int group_;
  const bool fused_;  // whether the query's gradient is computed too
  const PingPongBarrier<Kernel::kGroups> ping_pong_;

  // These hold for a whole item.
  Fragment<Kernel::kHeadSize> row_gradient_;
  Fragment<Kernel::kValueSize> value_gradient_;
  QueryStatistics<2> row_statistics_{};
  WarpSpans spans_{};

  LogitTerms terms_{};
  int terms_head_ = 0;

  unsigned item_ = 0;
  unsigned step_ = 0;
  bool first_ = true;  // whether the step is its item's first
};

}  // namespace jaxflash::cuda::sm90
