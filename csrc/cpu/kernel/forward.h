// The forward pass of one block of queries: an online softmax over tiles of keys.
#pragma once

#include "core/softmax.h"
#include "cpu/kernel/logits.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real>
class Forward {
 public:
  Forward(const ForwardCall& call, Scratch& scratch)
      : call_(call),
        attention_(call.attention),
        shape_(attention_.shape),
        logits_(scratch, attention_),
        tile_(scratch, shape_),
        queries_(scratch, shape_.head_size),
        outputs_(scratch, shape_.value_size),
        weights_(take_matrix<Real>(scratch, kTileKeys, kWidth)),
        by_query_(take_matrix<Real>(scratch, kWidth, larger(shape_.head_size, shape_.value_size))) {
  }

  void run(const SegmentIndex& segments, const Part& part) {
    block_.locate(attention_.mask, segments, part.b, part.heads.begin, part.queries);
    for (int s = 0; s < block_.count; ++s) start(s);
    block_.for_tiles(attention_.mask, part.keys, [&](Interval tile, const Interval* visible) {
      tile_.read(attention_, part.b, part.heads.begin, tile);
      for (int s = 0; s < block_.count; ++s) {
        if (!visible[s].empty()) attend(s, visible[s], visible[s].begin - tile.begin);
      }
    });
    for (int s = 0; s < block_.count; ++s) finish(s);
  }

 private:
  using Reals = Vector<Real>;
  static constexpr int kWidth = kStrip<Real>;

  void start(int s) {
    const Strip<Real>& strip = block_.strips[s];
    TokenRun lanes = strip.queries;
    lanes.count = kWidth;
    read_tokens(by_query_, attention_.dtype, attention_.query, lanes,
                [&](int lane) { return strip.sees_keys(lane); });
    transpose(queries_[s], by_query_, kWidth, shape_.head_size);
    fill(outputs_[s].data, size_t{kWidth} * round_up(shape_.value_size, kLanes<Real>), 0);
    fill(maxima_[s], kWidth, kHidden<Real>);
    fill(sums_[s], kWidth, 0);
  }

  // `keys` begin at row `first_row` of the tile.
  void attend(int s, Interval keys, int first_row) {
    const Strip<Real>& strip = block_.strips[s];
    const int count = keys.end - keys.begin;
    multiply<Update::kSet>(weights_, as_is(tile_.keys.from(first_row)), queries_[s], count,
                           shape_.head_size);
    logits_.compute(weights_, strip, keys);
    exponentiate(s, count);
    if (attention_.dropout.seeds) {
      const StripDropout<Real> dropout(attention_, strip.queries, keys.begin);
      update(weights_, count,
             [&](Reals x, int row, int lane) { return dropout.apply(x, row, lane); });
    }
    multiply<Update::kAdd>(outputs_[s], transposed(tile_.values.from(first_row)), weights_,
                           shape_.value_size, count);
  }

  // Turns logits into weights relative to each query's new maximum, and rescales its sums to that.
  void exponentiate(int s, int count) {
    const Matrix<Real> weights = weights_;
    Reals maxima[kStripVectors], offsets[kStripVectors], decays[kStripVectors];
    Reals sums[kStripVectors] = {};
    for (int v = 0; v < kStripVectors; ++v) maxima[v] = load(maxima_[s] + v * kLanes<Real>);
    for (int row = 0; row < count; ++row) {
      for (int v = 0; v < kStripVectors; ++v) {
        const Reals logit = load(weights[row] + v * kLanes<Real>);
        maxima[v] = logit > maxima[v] ? logit : maxima[v];
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      offsets[v] = maxima[v] == kHidden<Real> ? Reals{} : maxima[v];
      decays[v] = exp<Real>(load(maxima_[s] + v * kLanes<Real>) - offsets[v]);
      store(maxima_[s] + v * kLanes<Real>, maxima[v]);
    }
    update(weights, count, [&](Reals logit, int, int lane) {
      const Reals weight = exp<Real>(logit - offsets[lane / kLanes<Real>]);
      sums[lane / kLanes<Real>] += weight;
      return weight;
    });
    update(Matrix<Real>{sums_[s]}, 1, [&](Reals sum, int, int lane) {
      return sum * decays[lane / kLanes<Real>] + sums[lane / kLanes<Real>];
    });
    update(outputs_[s], shape_.value_size,
           [&](Reals output, int, int lane) { return output * decays[lane / kLanes<Real>]; });
  }

  void finish(int s) {
    const TokenRun& run = block_.strips[s].queries;
    const Real sink = per_head(attention_.score.sinks, shape_, run.b, run.head, kHidden<Real>);
    Real* lse = static_cast<Real*>(call_.lse) + shape_.row_offset(run.b, run.head, run.first);
    Real factors[kWidth] = {};
    for (int lane = 0; lane < run.count; ++lane) {
      const FinishedRow<Real> row = finish_row(maxima_[s][lane], sums_[s][lane], sink);
      factors[lane] = row.output_factor;
      lse[lane] = row.lse;
    }
    update(outputs_[s], shape_.value_size, [&](Reals output, int, int lane) {
      const Reals factor = load(factors + lane);
      return factor == Real(0) ? factor : output * factor;
    });
    transpose(by_query_, outputs_[s], shape_.value_size, kWidth);
    write_tokens<Real>(attention_.dtype, call_.output, run, by_query_,
                       attention_.dropout.keep_factor);
  }

  const ForwardCall& call_;
  const Attention& attention_;
  const Shape& shape_;
  Logits<Real> logits_;
  KeyTile<Real> tile_;
  StripMatrices<Real> queries_;
  StripMatrices<Real> outputs_;  // sums of weights times values
  Matrix<Real> weights_;         // of one strip and one tile
  Matrix<Real> by_query_;        // a strip's tokens as the arrays have them
  Block<Real> block_;
  Real maxima_[Block<Real>::kMaxStrips][kWidth];
  Real sums_[Block<Real>::kMaxStrips][kWidth];
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
