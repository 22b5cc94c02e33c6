// Matrices in scratch memory: their product and their transposition.
#pragma once

#include "cpu/kernel/vector.h"
#include "cpu/parallel.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

// A product keeps kProductRows x kStripVectors sums in registers.
inline constexpr int kStripVectors = 2;
#if defined(__AVX512F__) || defined(__aarch64__)
inline constexpr int kProductRows = 8;  // of 32 registers
#elif defined(__AVX2__)
inline constexpr int kProductRows = 6;  // of 16
#else
inline constexpr int kProductRows = 4;  // of 16, with some for products that are not fused
#endif

// The columns that a product computes at once.
template <class Real>
inline constexpr int kStrip = kStripVectors * kLanes<Real>;

template <class Real>
struct Matrix {
  Real* data = nullptr;
  ptrdiff_t stride = 0;

  JAXFLASH_INLINE Real* operator[](ptrdiff_t row) const { return data + row * stride; }
  JAXFLASH_INLINE Matrix from(ptrdiff_t row, ptrdiff_t column = 0) const {
    return {(*this)[row] + column, stride};
  }
};

// Has whole strips of columns and whole vectors of rows, so it can be transposed in squares.
template <class Real>
Matrix<Real> take_matrix(Scratch& scratch, int rows, int columns) {
  const ptrdiff_t stride = round_up(columns, kStrip<Real>);
  const size_t bytes = sizeof(Real) * round_up(rows, kLanes<Real>) * stride;
  return {static_cast<Real*>(scratch.take(bytes)), stride};
}

template <class Real>
void fill(Matrix<Real> matrix, int rows, int columns, std::type_identity_t<Real> value) {
  for (int row = 0; row < rows; ++row) fill(matrix[row], columns, value);
}

template <class Real>
bool is_finite(Matrix<Real> matrix, int rows) {
  using Bits = Vector<Real, Integer<Real>>;
  Bits found = {};
  for (ptrdiff_t index = 0; index < rows * matrix.stride; index += kLanes<Real>) {
    const Vector<Real> x = load(matrix.data + index);
    found |= (Bits)(x - x);  // +0 or NaN
  }
  // Writing to one of its lanes would keep the vector in memory throughout.
  Integer<Real> any = 0;
  for (int lane = 0; lane < kLanes<Real>; ++lane) any |= found[lane];
  return !any;
}

// Zeroes the rows that hold a NaN or an infinity, and returns a bit for each, of at most 64. A
// weight of zero would not keep them out of a product.
template <class Real>
uint64_t clear_spoiled_rows(Matrix<Real> matrix, int rows) {
  if (is_finite(matrix, rows)) return 0;
  uint64_t spoiled = 0;
  for (int row = 0; row < rows; ++row) {
    if (is_finite(matrix.from(row), 1)) continue;
    fill(matrix[row], matrix.stride, 0);
    spoiled |= uint64_t{1} << row;
  }
  return spoiled;
}

// A product's left side. It is read one element at a time, so it may lie either way.
template <class Real, bool kTransposed>
struct Factor {
  const Real* data;
  ptrdiff_t stride;

  JAXFLASH_INLINE ptrdiff_t row_stride() const { return kTransposed ? 1 : stride; }
  JAXFLASH_INLINE ptrdiff_t depth_stride() const { return kTransposed ? stride : 1; }
};

template <class Real>
Factor<Real, false> as_is(Matrix<Real> matrix) {
  return {matrix.data, matrix.stride};
}

template <class Real>
Factor<Real, true> transposed(Matrix<Real> matrix) {
  return {matrix.data, matrix.stride};
}

enum class Update { kSet, kAdd };

// `result = left * right` or `result += left * right`, for `kVectors` vectors of columns. Each sum
// starts from zero and runs in order of depth.
template <Update kUpdate, class Real, int kRows, int kVectors, bool kTransposed>
[[gnu::noinline]] void multiply_run(Matrix<Real> result, Factor<Real, kTransposed> left,
                                    Matrix<Real> right, int rows, int depth) {
  for (; rows >= kRows; rows -= kRows) {
    Vector<Real> sums[kRows][kVectors] = {};
    const Real* elements = left.data;
    for (int k = 0; k < depth; ++k, elements += left.depth_stride()) {
      Vector<Real> columns[kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) columns[v] = load(right[k] + v * kLanes<Real>);
#pragma GCC unroll 8
      for (int row = 0; row < kRows; ++row) {
        const Real element = elements[row * left.row_stride()];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums[row][v] += element * columns[v];
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Real* address = result[row] + v * kLanes<Real>;
        store(address, kUpdate == Update::kAdd ? load(address) + sums[row][v] : sums[row][v]);
      }
    }
    left.data += kRows * left.row_stride();
    result = result.from(kRows);
  }
  if constexpr (kRows > 1) {
    if (rows > 0)
      multiply_run<kUpdate, Real, kRows - 1, kVectors>(result, left, right, rows, depth);
  }
}

// One sum over a large head would lose too much to rounding, so it starts anew after this many.
inline constexpr int kLongestRun = 128;

// The same for any depth.
template <Update kUpdate, class Real, int kRows = kProductRows, int kVectors = kStripVectors,
          bool kTransposed>
JAXFLASH_INLINE void multiply(Matrix<Real> result, Factor<Real, kTransposed> left,
                              Matrix<Real> right, int rows, int depth) {
  multiply_run<kUpdate, Real, kRows, kVectors>(result, left, right, rows,
                                               smaller(depth, kLongestRun));
  for (int done = kLongestRun; done < depth; done += kLongestRun) {
    left.data += kLongestRun * left.depth_stride();
    multiply_run<Update::kAdd, Real, kRows, kVectors>(result, left, right.from(done), rows,
                                                      smaller(depth - done, kLongestRun));
  }
}

// The same for any number of columns, which is rounded up to whole strips.
template <Update kUpdate, class Real, bool kTransposed>
void multiply_across(Matrix<Real> result, Factor<Real, kTransposed> left, Matrix<Real> right,
                     int rows, int depth, int columns) {
  int column = 0;
  // So few rows have too few sums in one strip to hide the latency of adding to them.
  for (; rows <= 2 && column + kStrip<Real> < columns; column += 2 * kStrip<Real>) {
    multiply<kUpdate, Real, 2, 2 * kStripVectors>(result.from(0, column), left,
                                                  right.from(0, column), rows, depth);
  }
  for (; column < columns; column += kStrip<Real>) {
    multiply<kUpdate>(result.from(0, column), left, right.from(0, column), rows, depth);
  }
}

// In each run of 2 * kSpan lanes, trades the second half of `a` for the first half of `b`.
template <int kSpan, class Real, int... kLane>
JAXFLASH_INLINE void trade_halves(Vector<Real>& a, Vector<Real>& b,
                                  std::integer_sequence<int, kLane...>) {
  const auto shuffled = [a, b]<int... kSource>(std::integer_sequence<int, kSource...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource...);
#else
    return __builtin_shuffle(a, b, Vector<Real, Integer<Real>>{kSource...});
#endif
  };
  constexpr int kCount = kLanes<Real>;
  a = shuffled(std::integer_sequence<int, (kLane & kSpan ? kCount + kLane - kSpan : kLane)...>{});
  b = shuffled(std::integer_sequence<int, (kLane & kSpan ? kCount + kLane : kLane + kSpan)...>{});
}

template <class Real, int kSpan = 1>
JAXFLASH_INLINE void transpose_square(Vector<Real>* rows) {
  if constexpr (kSpan < kLanes<Real>) {
#pragma GCC unroll 16
    for (int row = 0; row < kLanes<Real>; ++row) {
      if (row & kSpan) continue;
      trade_halves<kSpan, Real>(rows[row], rows[row + kSpan],
                                std::make_integer_sequence<int, kLanes<Real>>{});
    }
    transpose_square<Real, 2 * kSpan>(rows);
  }
}

// `rows` and `columns` are the source's, and are rounded up to whole vectors.
template <class Real>
[[gnu::noinline]] void transpose(Matrix<Real> result, Matrix<Real> source, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes<Real>) {
    for (int column = 0; column < columns; column += kLanes<Real>) {
      Vector<Real> square[kLanes<Real>];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<Real>; ++i) square[i] = load(source[row + i] + column);
      transpose_square<Real>(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes<Real>; ++i) store(result[column + i] + row, square[i]);
    }
  }
}

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
