// From a forward task's sums to the call's results: at once, or through partial sums and a merge.
#pragma once

#include "core/softmax.h"
#include "cpu/kernel/elements.h"
#include "cpu/kernels.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

// The online softmax of one row of a task.
template <class Real>
struct RowSums {
  Real maximum;
  Real sum;      // of the weights
  Real* output;  // the sum of weights times values
};

// Overwrites `sums.output`. Every route shares one copy of this code, and so its roundings.
template <class Real>
[[gnu::noinline]] void write_row(const ForwardCall& call, const ForwardTask& task, int row,
                                 RowSums<Real> sums) {
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const int b = task.part.b;
  const int head = task.part.head_of(row);
  const int token = task.sequence.first + task.part.query_of(row);
  const FinishedRow<Real> finished = finish_row(
      sums.maximum, sums.sum, per_head(attention.score.sinks, shape, b, head, kHidden<Real>));
  const int64_t offset = shape.row_offset(task.entry, head, token);
  static_cast<Real*>(call.lse)[offset] = finished.lse;
  if (call.lse_remainder) static_cast<Real*>(call.lse_remainder)[offset] = finished.lse_remainder;
  if (call.max_logits) static_cast<Real*>(call.max_logits)[offset] = sums.maximum;

  Real factor = finished.output_factor;
  if (factor == 0) {
    fill(sums.output, shape.value_size, 0);
  } else {
    factor *= static_cast<Real>(attention.dropout.keep_factor) *
              attention.score.value_descales.of<Real>(b, shape.key_head_of(head));
  }
  if (attention.is_invariant) {
    // A sum that has underflowed to -0 loses its sign to a hidden key, so it always must.
    for (int index = 0, size = shape.value_size; index < size; ++index) sums.output[index] += 0;
  }
  const TokenRun run{task.entry, head, token, 1};
  const Matrix<Real> output{sums.output};
  write_tokens(attention.dtype, call.output, run, output, factor);
  if (call.output_remainder.data) {
    write_remainders(call.output_remainder, attention.dtype, call.output, run, output, factor);
  }
}

// A partial row holds the maximum, the sum and the output of a row over some of its keys.
template <class Real>
RowSums<Real> sums_of(Real* partial) {
  return {partial[0], partial[1], partial + 2};
}

// That of a row, `piece` pieces of keys after the task's own.
template <class Real>
Real* partial_row(const Shape& shape, const ForwardTask& task, int piece, int row) {
  return static_cast<Real*>(task.partials) +
         (int64_t{piece} * task.part.rows() + row) * partial_size(shape);
}

template <class Real>
void save_row(const Shape& shape, Real* partial, RowSums<Real> sums) {
  partial[0] = sums.maximum;
  partial[1] = sums.sum;
  read_row(partial + 2, sums.output, shape.value_size);
}

// Adds the sums over further keys to a partial row. Only the side with the lower maximum is
// multiplied, so a side that saw no key changes no bit of the other.
template <class Real>
[[gnu::noinline]] void join_row(const Shape& shape, Real* partial, RowSums<Real> sums) {
  const RowSums<Real> total = sums_of(partial);
  const bool rises = sums.maximum > total.maximum;
  const RowSums<Real> low = rises ? total : sums, high = rises ? sums : total;
  const Real weight =
      high.maximum == kHidden<Real> ? 0 : exp<Real>(broadcast(low.maximum - high.maximum))[0];
  partial[0] = high.maximum;
  partial[1] = low.sum * weight + high.sum;
  for (int index = 0, size = shape.value_size; index < size; ++index) {
    total.output[index] = low.output[index] * weight + high.output[index];
  }
}

template <class Real>
void merge_pieces(const ForwardCall& call, const ForwardTask& task, int pieces) {
  const Shape& shape = call.attention.shape;
  for (int row = 0; row < task.part.rows(); ++row) {
    Real* total = partial_row<Real>(shape, task, 0, row);
    for (int piece = 1; piece < pieces; ++piece) {
      join_row(shape, total, sums_of(partial_row<Real>(shape, task, piece, row)));
    }
    write_row(call, task, row, sums_of(total));
  }
}

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
