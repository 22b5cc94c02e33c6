// The forward pass of one block of queries: an online softmax over tiles of keys.
#pragma once

#include "cpu/kernel/logits.h"
#include "cpu/kernel/products.h"
#include "cpu/kernel/results.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

template <class Real, class Products>
class Forward {
 public:
  Forward(const ForwardCall& call, const Functions& functions, const ForwardTask& task,
          Scratch& scratch)
      : call_(call),
        task_(task),
        attention_(call.attention),
        mods_(scratch, functions, task.part.head_count() == 1),
        logits_(scratch, attention_, mods_),
        tile_(scratch, attention_, task.pages),
        products_(scratch, attention_.shape),
        weights_(take_matrix<Real>(scratch, kTileKeys, kWidth)),
        totals_(take_matrix<Real>(scratch, attention_.is_invariant ? task.part.rows() : 0,
                                  partial_size(attention_.shape))) {
    attention_.mask = mask_of(attention_.mask, task.sequence);
  }

  void run(const SegmentIndex& segments) {
    const Part& part = task_.part;
    block_.locate(attention_.mask, segments, part);
    for (int s = 0; s < block_.count; ++s) start(s);
    const int origin = part.segment < 0 ? 0 : segments.find(part.b, part.segment).keys.begin;
    block_.for_tiles(attention_.mask, mods_, part.keys, origin,
                     [&](Interval tile, const Interval* visible) {
                       if (attention_.is_invariant) enter_piece((tile.begin - origin) / kPieceKeys);
                       tile_.read(attention_, part.b, part.heads.begin, tile);
                       for (int s = 0; s < block_.count; ++s) {
                         if (!visible[s].empty())
                           attend(s, visible[s], visible[s].begin - tile.begin);
                       }
                     });
    finish();
  }

 private:
  using Reals = Vector<Real>;
  static constexpr int kWidth = kStrip<Real>;

  void start(int s) {
    const Strip<Real>& strip = block_.strips[s];
    products_.start(s, strip.queries.count, [&](Matrix<Real> rows) {
      for (int lane = 0; lane < kWidth; ++lane) {
        const int token = task_.sequence.first + strip.query_of(lane);
        read_tokens(rows.from(lane), attention_.dtype, attention_.query,
                    {task_.entry, strip.head_of(lane), token, 1},
                    [&](int) { return strip.sees_keys(lane); });
      }
    });
    clear_sums(s);
  }

  void clear_sums(int s) {
    products_.clear_outputs(s);
    fill(maxima_[s], kWidth, kHidden<Real>);
    fill(sums_[s], kWidth, 0);
  }

  // Sets the sums aside if they are those of an earlier piece of keys.
  void enter_piece(int piece) {
    if (piece_ != piece && piece_ >= 0) {
      for_rows([&](int row, RowSums<Real> sums) {
        (has_totals_ ? join_row<Real> : save_row<Real>)(attention_.shape, totals_[row], sums);
      });
      has_totals_ = true;
      for (int s = 0; s < block_.count; ++s) clear_sums(s);
    }
    piece_ = piece;
  }

  // `keys` begin at row `first_row` of the tile.
  void attend(int s, Interval keys, int first_row) {
    const Strip<Real>& strip = block_.strips[s];
    const int count = keys.end - keys.begin;
    products_.dot(weights_, s, tile_.keys.from(first_row), count);
    logits_.compute(weights_, strip, keys);
    tile_.hide_missing(weights_, first_row, count);
    tile_.show_spoiled(weights_, first_row, count);
    Real decays[kWidth];
    exponentiate(s, count, decays);
    if (attention_.dropout.seeds) {
      const StripDropout<Real> dropout(attention_, strip.queries, keys.begin);
      update(weights_, count,
             [&](Reals x, int row, int lane) { return dropout.apply(x, row, lane); });
    }
    products_.accumulate(s, decays, weights_, tile_.values.from(first_row), count);
  }

  // Turns logits into weights relative to each query's new maximum. `decays` rescale earlier sums
  // to that.
  void exponentiate(int s, int count, Real* decays) {
    const Matrix<Real> weights = weights_;
    Reals maxima[kStripVectors], offsets[kStripVectors];
    Reals sums[kStripVectors] = {};
    for (int v = 0; v < kStripVectors; ++v) maxima[v] = load(maxima_[s] + v * kLanes<Real>);
    for (int row = 0; row < count; ++row) {
      for (int v = 0; v < kStripVectors; ++v) {
        const Reals logit = load(weights[row] + v * kLanes<Real>);
        maxima[v] = logit > maxima[v] ? logit : maxima[v];
      }
    }
    for (int v = 0; v < kStripVectors; ++v) {
      Real* maximum = maxima_[s] + v * kLanes<Real>;
      offsets[v] = maxima[v] == kHidden<Real> ? Reals{} : maxima[v];
      store(decays + v * kLanes<Real>, exp<Real>(load(maximum) - offsets[v]));
      store(maximum, maxima[v]);
    }
    update(weights, count, [&](Reals logit, int, int lane) {
      const Reals weight = exp<Real>(logit - offsets[lane / kLanes<Real>]);
      sums[lane / kLanes<Real>] += weight;
      return weight;
    });
    update(Matrix<Real>{sums_[s]}, 1, [&](Reals sum, int, int lane) {
      return sum * load(decays + lane) + sums[lane / kLanes<Real>];
    });
  }

  void finish() {
    const Shape& shape = attention_.shape;
    for_rows([&](int row, RowSums<Real> sums) {
      if (has_totals_) {
        join_row(shape, totals_[row], sums);
        sums = sums_of(totals_[row]);
      }
      if (task_.partials) {
        save_row(shape, partial_row<Real>(shape, task_, 0, row), sums);
      } else {
        write_row(call_, task_, row, sums);
      }
    });
  }

  // Calls `use(row, sums)` for each row of the part's own queries.
  void for_rows(const auto& use) {
    for (int s = 0; s < block_.count; ++s) {
      const Strip<Real>& strip = block_.strips[s];
      const Matrix<Real> outputs = products_.outputs(s);
      for (int lane = 0; lane < strip.queries.count; ++lane) {
        if (!task_.part.has_query(attention_.mask, strip.query_of(lane))) continue;
        use(s * kWidth + lane, RowSums<Real>{maxima_[s][lane], sums_[s][lane], outputs[lane]});
      }
    }
  }

  const ForwardCall& call_;
  const ForwardTask& task_;
  Attention attention_;  // with the sequence's own mask
  BlockMods<Real> mods_;
  Logits<Real> logits_;
  KeyTile<Real> tile_;
  Products products_;
  Matrix<Real> weights_;  // of one strip and one tile
  Matrix<Real> totals_;   // of an invariant pass: partial rows, over the pieces before `piece_`
  bool has_totals_ = false;
  int piece_ = -1;
  Block<Real> block_;
  Real maxima_[Block<Real>::kMaxStrips][kWidth];
  Real sums_[Block<Real>::kMaxStrips][kWidth];
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
