// The forward pass's two matrix products, in a layout for many queries and in one for a few.
//
// Both add up the same terms in the same order, so they agree bit for bit with each other and with
// the backward pass. For both, `weights` has a row for each key and a column for each query.
#pragma once

#include "cpu/kernel/key_tile.h"
#include "cpu/kernel/strip.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

// A lane for each query. A strip costs the same however few of its lanes are in use.
template <class Real>
class WideProducts {
 public:
  WideProducts(Scratch& scratch, const Shape& shape)
      : shape_(shape),
        queries_(scratch, shape.head_size),
        outputs_(scratch, shape.value_size),
        by_query_(take_matrix<Real>(scratch, kWidth, larger(shape.head_size, shape.value_size))) {}

  // `read(rows)` fills a row for each lane of strip `s`, of which `count` hold a query.
  template <class Read>
  void start(int s, int /*count*/, const Read& read) {
    read(by_query_);
    transpose(queries_[s], by_query_, kWidth, shape_.head_size);
  }

  void clear_outputs(int s) {
    fill(outputs_[s].data, size_t{kWidth} * round_up(shape_.value_size, kLanes<Real>), 0);
  }

  void dot(Matrix<Real> weights, int s, Matrix<Real> keys, int count) {
    multiply<Update::kSet>(weights, as_is(keys), queries_[s], count, shape_.head_size);
  }

  // Multiplies each query's output by its decay, and adds the weighted values.
  void accumulate(int s, const Real* decays, Matrix<Real> weights, Matrix<Real> values, int count) {
    update(outputs_[s], shape_.value_size,
           [=](Vector<Real> output, int, int lane) { return output * load(decays + lane); });
    multiply<Update::kAdd>(outputs_[s], transposed(values), weights, shape_.value_size, count);
  }

  // A row for each query, until the next call.
  Matrix<Real> outputs(int s) {
    transpose(by_query_, outputs_[s], shape_.value_size, kWidth);
    return by_query_;
  }

 private:
  static constexpr int kWidth = kStrip<Real>;

  const Shape& shape_;
  StripMatrices<Real> queries_;
  StripMatrices<Real> outputs_;
  Matrix<Real> by_query_;
};

// A lane for each key, and then for each element of a value. It takes a single strip of at most
// `kMaxQueries`, and costs in proportion to their number, plus the transposition of the keys.
template <class Real>
class NarrowProducts {
 public:
  static constexpr int kMaxQueries = kLanes<Real>;

  NarrowProducts(Scratch& scratch, const Shape& shape)
      : shape_(shape),
        queries_(take_matrix<Real>(scratch, kStrip<Real>, shape.head_size)),
        outputs_(take_matrix<Real>(scratch, kMaxQueries, shape.value_size)),
        keys_(take_matrix<Real>(scratch, shape.head_size, kTileKeys)),
        dots_(take_matrix<Real>(scratch, kStrip<Real>, kTileKeys)) {}

  template <class Read>
  void start(int, int count, const Read& read) {
    rows_ = count;
    read(queries_);
    fill(dots_.data, kStrip<Real> * dots_.stride, 0);
  }

  void clear_outputs(int) { fill(outputs_.data, rows_ * outputs_.stride, 0); }

  void dot(Matrix<Real> weights, int, Matrix<Real> keys, int count) {
    transpose(keys_, keys, count, shape_.head_size);
    multiply_across<Update::kSet>(dots_, as_is(queries_), keys_, rows_, shape_.head_size, count);
    transpose(weights, dots_, kStrip<Real>, count);
  }

  void accumulate(int, const Real* decays, Matrix<Real> weights, Matrix<Real> values, int count) {
    for (int row = 0; row < rows_; ++row) {
      for (int column = 0; column < shape_.value_size; column += kLanes<Real>) {
        store(outputs_[row] + column, load(outputs_[row] + column) * decays[row]);
      }
    }
    multiply_across<Update::kAdd>(outputs_, transposed(weights), values, rows_, count,
                                  shape_.value_size);
  }

  Matrix<Real> outputs(int) { return outputs_; }

 private:
  const Shape& shape_;
  int rows_ = 0;
  Matrix<Real> queries_;
  Matrix<Real> outputs_;
  Matrix<Real> keys_;  // a column for each
  Matrix<Real> dots_;  // a row for each query
};

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
