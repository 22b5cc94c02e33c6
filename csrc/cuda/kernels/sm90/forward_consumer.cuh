// A consumer warp of Hopper's forward kernel.
//
// Each warpgroup owns 64 queries. A step starts its own S = Q K^T and the previous step's
// O += P V, and takes the softmax of the first while the second runs. Steps follow one another
// across items, so an item's output leaves during the next one's first step.
#pragma once

#include "cuda/kernels/sm90/forward_storage.cuh"
#include "cuda/kernels/sm90/one_sided_alibi.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/online_softmax.cuh"
#include "cuda/kernels/tile/remainders.cuh"

namespace jaxflash::cuda::sm90 {

template <class Config>
class ForwardConsumer {
  using Kernel = Forward<Config>;
  using Element = typename Config::Element;
  using Values = typename Kernel::Values;
  using Scores = Fragment<Kernel::kColumns>;
  using Softmax = OnlineSoftmax<Element, Kernel::kDrops>;
  static constexpr Side kSide = Kernel::kSide;
  static constexpr unsigned kOptions = Config::kOptions;
  // One that the exponents may take in steps with no mask, which rounds differently.
  static constexpr unsigned kExponentOption = Config::kInvariant ? 0 : kOptions;
  static constexpr int kStages = Kernel::kStages;

 public:
  JAXFLASH_DEVICE ForwardConsumer(const ForwardParameters& parameters,
                                  typename Kernel::Shared& shared, int warp)
      : parameters_(parameters),
        attention_(parameters.call.attention),
        shared_(shared),
        warp_(warp),
        group_(warp / kGroupWarps),
        ping_pong_(group_, Config::kPingPong),
        factor_(kOptions == kSoftcap                         ? parameters.scalars.softcap
                : kOptions == kBias || kOptions == kScoreMod ? 1.0f
                                                             : parameters.scalars.scale) {
    clear(output_);
    clear(weights_);
  }

  JAXFLASH_DEVICE void run() {
    next_flags_ = shared_.steps.wait(0);
    if (next_flags_ & Step::kStop) return;  // A ragged batch may have fewer items than blocks.
    spans_ = spans_of(0);
    for (;; ++step_) {
      while (Config::kShortcuts && next_flags_ == 0) unmasked_steps();
      if (next_flags_ & Step::kStop) break;
      any_step(next_flags_);
    }
    if (Config::kDefersOutput && is_output_due_) write_output(finished_, factor_, step_ - 2);
    shared_.pipeline.consumer_wait(step_);
    start_pv();
    finish_pv();
    write_output(softmax_, factor_, step_ - 1);
    Kernel::Epilogue::drain();
  }

 private:
  // A step that may be masked, or an item's first or last.
  JAXFLASH_DEVICE void any_step(int flags) {
    const bool first = flags & Step::kFirst;
    const float previous_factor = factor_;
    Scores scores;
    if (first) shared_.query_pipelines[group_].consumer_wait(item_);
    if constexpr (Config::kDefersOutput) {
      start_products_around_output(scores);
      is_output_due_ = first && step_ > 0;
    } else {
      start_products(scores, [] {});
    }

    // None of this needs the scores.
    FragmentBits<Kernel::kColumns> visible;
    if (flags & Step::kPartial) {
      visible =
          shared_.steps.visible(attention_.mask, parameters_.plan, spans_, step_, flags, warp_);
    }
    if (first) terms_ = LogitTerms::of<kSide, kOptions>(attention_, parameters_.scalars, coord());
    next_flags_ = shared_.steps.wait(step_ + 1);
    if (flags & Step::kLast) spans_ = spans_of(step_ + 1);

    finish_qk(scores);
    if (flags & Step::kLast) shared_.query_pipelines[group_].consumer_release(item_++);
    apply_score_rule(scores);
    if (flags & Step::kPartial) visible.fill_others(scores, -INFINITY);
    if (!try_softmax(!first && softmax_.is_settled(), linear_exponents(scores, factor_))) {
      if (first) {
        if (!Config::kDefersOutput && step_ > 0) write_output(softmax_, previous_factor, step_ - 1);
        finished_ = softmax_;
        softmax_ = {};
      }
      rescaling_softmax(scores, first);
    }
    if (!first) finished_ = {};  // which frees its registers
    accumulates_ = !first;
  }

  // A step with no flags is one straight run of instructions, in which the arithmetic hides behind
  // the exponentials. `attempt(scores)` leaves the logits there if it fails.
  JAXFLASH_DEVICE void unmasked_step(auto attempt, auto after_rescaling) {
    Scores scores;
    start_products(scores, [&] { next_flags_ = shared_.steps.wait(step_ + 1); });
    if (__builtin_expect(!attempt(scores), false)) {
      rescaling_softmax(scores, false);
      after_rescaling();
    }
    accumulates_ = true;
    ++step_;
  }

  // One such step, or a run of them under the softcap's polynomial.
  JAXFLASH_DEVICE void unmasked_steps() {
    constexpr int kStepsPerVote = 16;
    const PolynomialSoftcap& polynomial = parameters_.polynomial_softcap;
    if (kExponentOption == kSoftcap &&
        group_agrees(group_, softmax_.lies_in(polynomial.rows, factor_))) {
      const auto attempt = [&](Scores& scores) {
        finish_qk(scores);
        return try_shortcut(scores, polynomial.exponents(scores));
      };
      const auto keep_in_range = [&] { softmax_.lower_limits(polynomial.ceiling, factor_); };
      const unsigned vote = step_ + kStepsPerVote;
      keep_in_range();
      do {
        unmasked_step(attempt, keep_in_range);
      } while (next_flags_ == 0 && step_ != vote);
    } else {
      unmasked_step([&](Scores& scores) { return try_unmasked(scores); }, [] {});
    }
  }

  JAXFLASH_DEVICE bool try_unmasked(Scores& scores) {
    if constexpr (kExponentOption == kAlibi) {
      const OneSidedAlibi<Kernel::kColumns> alibi(terms_, shared_.steps.coord_of(step_).column);
      const bool agreed = group_agrees(group_, alibi.applies());
      finish_qk(scores);
      if (__builtin_expect(agreed, true))
        return try_shortcut(scores, alibi.exponents(scores, factor_));
    } else if constexpr (kExponentOption == kScoreMod && kHasProductExponents) {
      const auto exponents =
          product_exponents(attention_, coord(), terms_.loads, parameters_.scalars.scale, scores);
      finish_qk(scores);
      return try_shortcut(scores, exponents);
    } else {
      finish_qk(scores);
    }
    apply_score_rule(scores);
    return try_softmax(true, linear_exponents(scores, factor_));
  }

  // For an option that the exponents can take in fewer instructions than the rule.
  JAXFLASH_DEVICE bool try_shortcut(Scores& scores, auto exponents) {
    if (__builtin_expect(try_softmax(true, exponents), true)) return true;
    apply_score_rule(scores);
    return false;
  }

  // The warp would stall between the products anyway, so `meanwhile()` costs little.
  JAXFLASH_DEVICE void start_products(Scores& scores, auto meanwhile) {
    start_qk(scores);
    meanwhile();
    start_pv();
    ping_pong_.arrive();
  }

  // The next item's P V is the first to overwrite an output.
  JAXFLASH_DEVICE void start_products_around_output(Scores& scores) {
    start_qk(scores);
    if (is_output_due_) {
      ping_pong_.arrive();
      write_output(finished_, factor_, step_ - 2);
    }
    start_pv();
    if (!is_output_due_) ping_pong_.arrive();
  }

  JAXFLASH_DEVICE void start_qk(Scores& scores) {
    shared_.pipeline.consumer_wait(step_);
    ping_pong_.wait();
    start_dot_products<Element>(scores, shared_.queries[group_], 0, shared_.keys[step_ % kStages]);
  }

  JAXFLASH_DEVICE void start_pv() {
    shared_.values.start_sum(output_, accumulates_, weights_, step_ % kStages);
  }

  JAXFLASH_DEVICE void finish_qk(Scores& scores) {
    finish_products<1>(scores);
    shared_.key_pipeline.consumer_release(step_);
  }

  JAXFLASH_DEVICE void finish_pv() {
    finish_products<0>(output_, weights_);
    shared_.pipeline.consumer_release(step_);
  }

  JAXFLASH_DEVICE auto step_terms() {
    if constexpr (Config::kStagesBias) {
      return TermsWithBias(terms_, parameters_.bias.serves<Config>(), [this](auto visit) {
        shared_.bias_pipelines[group_].consumer_wait(step_);
        shared_.bias.read(parameters_.bias, warp_, step_, visit);
        shared_.bias_pipelines[group_].consumer_release(step_);
      });
    } else {
      return terms_;
    }
  }

  JAXFLASH_DEVICE void apply_score_rule(Scores& scores) {
    const float factor = make_logits<Element, kSide, kOptions>(attention_, parameters_.scalars,
                                                               step_terms(), coord(), scores);
    if constexpr (Config::kGeneral) factor_ = factor;
  }

  // The softmax at its present shifts. Whether or not that succeeds, P V has finished afterwards.
  JAXFLASH_DEVICE bool try_softmax(bool tries, auto exponents) {
    // A group's warps must all wait at the same instruction.
    const auto midway = [&] {
      // ptxas would move the wait for the products up past the exponentials, but for this loop.
      if constexpr (Config::kAhead > 0) shared_.pipeline.consumer_wait(step_);
      finish_pv();
    };
    return with_dropout([&](auto keeps) {
      return softmax_.template try_weights<Config::kAhead>(tries, exponents, factor_, keeps, midway,
                                                           weights_);
    });
  }

  JAXFLASH_DEVICE void rescaling_softmax(Scores& logits, bool first) {
    const auto rescale = [&](const float (&corrections)[2]) {
      if (!first) output_.each([&](float& x, int half, int) { x *= corrections[half]; });
    };
    with_dropout(
        [&](auto keeps) { softmax_.make_weights(logits, factor_, keeps, rescale, weights_); });
  }

  // Calls `use(keeps)` with dropout's decisions.
  JAXFLASH_DEVICE auto with_dropout(auto use) const {
    if (!Kernel::kDrops || (Config::kGeneral && !attention_.dropout.seeds)) {
      return use([](int, int) { return true; });
    }
    const FragmentDropout<kSide> dropout(attention_, coord());
    return use([&](int half, int slot) { return dropout.keeps(half, slot); });
  }

  // The epilogue of the item that ended with `step`.
  JAXFLASH_DEVICE void write_output(const Softmax& softmax, float factor, unsigned step) {
    const ForwardCall& call = parameters_.call;
    const TileCoord item = shared_.steps.coord_of(step, warp_);
    const StoredRows rows = parameters_.plan.rows_of(attention_.mask, item.b);
    const float gain =
        Kernel::kDrops || Config::kGeneral ? parameters_.scalars.gain_of(attention_, item) : 1.0f;
    float factors[2];
    finish_rows(softmax, call, rows, item, factor,
                {gain * softmax.unrounding(0, Values::of_weights(output_, 0)),
                 gain * softmax.unrounding(1, Values::of_weights(output_, 1))},
                factors);
    if constexpr (Config::kDefersOutput) {  // In place, since the scores' registers are taken.
      output_.each([&](float& x, int half, int) { x *= factors[half]; });
      pin(output_);
      factors[0] = factors[1] = 1;
    }
    const Fragment<Kernel::kValueSize> sums = Values::of_values(output_);
    store_remainders<Element>(sums, factors, call.output_remainder, rows, item.head, item.row);
    auto& epilogue = shared_.epilogues[warp_];
    epilogue.drain();
    send_rows<Element>(epilogue, sums, factors, parameters_.output, rows, item.head, item.row);
  }

  JAXFLASH_DEVICE TileCoord coord() const { return shared_.steps.coord_of(step_, warp_); }
  JAXFLASH_DEVICE WarpSpans spans_of(unsigned step) const {
    return shared_.steps.spans_of(attention_.mask, parameters_.plan, step, warp_);
  }

  const ForwardParameters& parameters_;
  const Attention& attention_;
  typename Kernel::Shared& shared_;
  const int warp_;
  const int group_;
  const PingPongBarrier<Kernel::kGroups> ping_pong_;

  // These describe the step before. Step 0 sums zero weights, and throws the result away.
  typename Values::Sums output_;
  PackedFragment<Element, Kernel::kColumns> weights_;
  Softmax softmax_;
  float factor_;  // that makes logits of the scores
  bool accumulates_ = false;

  // With `kDefersOutput`, these describe the item before, until its output has left.
  Softmax finished_;
  bool is_output_due_ = false;

  // These hold for a whole item.
  LogitTerms terms_{};
  WarpSpans spans_;

  unsigned item_ = 0;
  unsigned step_ = 0;
  int next_flags_;
};

}  // namespace jaxflash::cuda::sm90
