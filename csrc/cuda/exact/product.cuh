// The two matrix products of attention, on the FMA units: tokens by tokens into scores, and scores
// by tokens into a result. Every thread of the block must call them together.
#pragma once

#include <cmath>

#include "cuda/exact/stage.cuh"
#include "cuda/exact/tile.cuh"

namespace jaxflash::cuda::exact {

// A thread's place in the grid. A warp is 4 by 8, and lanes that differ in bit 0 share a row while
// those that differ in bit 1 share a column: then a 16-byte load of either operand takes two passes
// through shared memory rather than four.
__device__ __forceinline__ int row_thread() {
  return (threadIdx.x >> 1 & 1) | (threadIdx.x >> 3 & 2) | (threadIdx.x >> 6 << 2);
}
__device__ __forceinline__ int column_thread() {
  return (threadIdx.x & 1) | (threadIdx.x >> 1 & 6) | (threadIdx.x >> 2 & 8);
}

// An operand in shared memory as `[term][index]`. Each of `kSharers` threads takes whole vectors of
// indices in turn.
template <class Real, int kPitch, int kSharers>
struct TermMajor {
  static constexpr int kVector = Vector<Real>::kSize;
  const Real (*data)[kPitch];
  int thread;

  // The index of a thread's `n`th element.
  __device__ __forceinline__ static int index(int thread, int n) {
    return (n / kVector * kSharers + thread) * kVector + n % kVector;
  }

  template <int kCount>
  __device__ __forceinline__ void read(int term, Real (&to)[kVector][kCount]) const {
#pragma unroll
    for (int k = 0; k < kVector; ++k) {
#pragma unroll
      for (int n = 0; n < kCount; n += kVector) {
        const auto loaded = reinterpret_cast<const Vector<Real>&>(data[term + k][index(thread, n)]);
#pragma unroll
        for (int e = 0; e < kVector; ++e) to[k][n + e] = loaded.at[e];
      }
    }
  }
};

// An operand as `[index][term]`, of which threads take single indices in turn. No product has two
// of these: both factors of a term would then lie in the same register bank.
template <class Real, int kPitch, int kSharers>
struct IndexMajor {
  static constexpr int kVector = Vector<Real>::kSize;
  const Real* data;
  int thread;

  __device__ __forceinline__ static int index(int thread, int n) { return n * kSharers + thread; }

  template <int kCount>
  __device__ __forceinline__ void read(int term, Real (&to)[kVector][kCount]) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const auto loaded =
          reinterpret_cast<const Vector<Real>&>(data[index(thread, n) * kPitch + term]);
#pragma unroll
      for (int k = 0; k < kVector; ++k) to[k][n] = loaded.at[k];
    }
  }
};

// One step of `sums += left * right`. Terms are added in order, so a dot product has the same bits
// whichever of its tokens is the row.
template <class Real, int kHeight, int kWidth, class Left, class Right>
__device__ __forceinline__ void multiply(Real (&sums)[kHeight][kWidth], Left left, Right right) {
  constexpr int kVector = Vector<Real>::kSize;
#pragma unroll
  for (int term = 0; term < kDepth; term += kVector) {
    Real lefts[kVector][kHeight];
    Real rights[kVector][kWidth];
    left.read(term, lefts);
    right.read(term, rights);
#pragma unroll
    for (int k = 0; k < kVector; ++k) {
#pragma unroll
      for (int i = 0; i < kHeight; ++i) {
#pragma unroll
        for (int n = 0; n < kWidth; ++n) {
          const int j = i % 2 ? kWidth - 1 - n : n;  // Each FMA shares a factor with the last.
          sums[i][j] = std::fma(lefts[k][i], rights[k][j], sums[i][j]);
        }
      }
    }
  }
}

// `scores[column][row] = columns[column] . rows[row]`. The caller synchronises before reading them.
template <class Real>
__device__ __forceinline__ void dot_products(typename Tile<Real>::Scores& scores,
                                             const Slab<Real>& rows, const Slab<Real>& columns,
                                             typename Tile<Real>::Stages& stages) {
  using T = Tile<Real>;
  using Columns = IndexMajor<Real, T::kDepthPitch, kColumnThreads>;
  using Rows = TermMajor<Real, T::kRowsPitch, kRowThreads>;
  Real sums[T::kEach][T::kEach] = {};
  pipeline(
      stages, rows.width,
      [&](typename T::Stage& to, int first) {
        stage_transposed<T::kRows, kDepth>(to.features.rows, rows.from(0, first));
        stage<T::kColumns, kDepth>(to.features.columns, columns.from(0, first));
      },
      [&](const typename T::Stage& from, int) {
        multiply(sums, Columns{from.features.columns[0], column_thread()},
                 Rows{from.features.rows, row_thread()});
      });
#pragma unroll
  for (int i = 0; i < T::kEach; ++i) {
#pragma unroll
    for (int j = 0; j < T::kEach; ++j) {
      scores.at[Columns::index(column_thread(), i)][Rows::index(row_thread(), j)] = sums[i][j];
    }
  }
}

// A thread's part of a weighted sum of tokens, and where it belongs.
template <class Real, int kWidth, class Weights>
struct Patch {
  static constexpr int kVector = Vector<Real>::kSize;
  static constexpr int kHeight = Tile<Real>::kEach;
  static constexpr int kFeatures = kWidth * kColumnThreads;
  using Tokens = TermMajor<Real, Tile<Real>::kColumns, kColumnThreads>;

  Real sums[kHeight][kWidth] = {};

  // Calls `visit(i, j, token, address)` for every `kStep`th sum that lies inside `result`.
  template <int kStep, class Visit>
  __device__ __forceinline__ static void each(const Slab<Real>& result, Visit visit) {
    const int token = Weights::index(row_thread(), 0);
    const Slab<Real> own = result.from(token, Tokens::index(column_thread(), 0));
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; j += kStep) {
        const Slab<Real> rest = own.from(Weights::index(0, i), Tokens::index(0, j));
        if (rest.tokens > 0 && rest.width > 0) visit(i, j, token + Weights::index(0, i), rest.data);
      }
    }
  }

  // `result = combine(token, result, sum)`, where no other block writes. An element always falls to
  // the same thread, so this needs no barrier.
  template <class Combine>
  __device__ __forceinline__ void update(const Slab<Real>& result, Combine combine) const {
    if (!result.is_aligned) {
      return each<1>(result, [&](int i, int j, int token, Real* address) {
        *address = combine(token, *address, sums[i][j]);
      });
    }
    // All the loads come first, so that their latency is paid once.
    Vector<Real> old[kHeight][kWidth / kVector] = {};
    each<kVector>(result, [&](int i, int j, int, Real* address) {
      old[i][j / kVector] = *reinterpret_cast<const Vector<Real>*>(address);
    });
    each<kVector>(result, [&](int i, int j, int token, Real* address) {
      Vector<Real> vector = old[i][j / kVector];
#pragma unroll
      for (int e = 0; e < kVector; ++e) vector.at[e] = combine(token, vector.at[e], sums[i][j + e]);
      *reinterpret_cast<Vector<Real>*>(address) = vector;
    });
  }

  // `result += factor * sum`, where other blocks add too.
  __device__ __forceinline__ void contribute(const Slab<Real>& result, Real factor) const {
    if (!result.is_aligned) {
      return each<1>(result, [&](int i, int j, int, Real* address) {
        atomicAdd(address, factor * sums[i][j]);
      });
    }
    each<kVector>(result, [&](int i, int j, int, Real* address) {
      Vector<Real> vector;
#pragma unroll
      for (int e = 0; e < kVector; ++e) vector.at[e] = factor * sums[i][j + e];
      add_atomically(address, vector);
    });
  }
};

// Sums `tokens` under the weights that `weights_from(first)` gives for the tokens from `first` on,
// a slice of the features at a time, and hands each to `finish(patch, first_feature)`.
template <class Real, class WeightsFrom, class Finish>
__device__ __forceinline__ void weighted_sums(WeightsFrom weights_from, const Slab<Real>& tokens,
                                              typename Tile<Real>::Stages& stages, Finish finish) {
  using T = Tile<Real>;
  using Weights = decltype(weights_from(0));
  const auto slice = [&]<class Slice>(Slice patch, int feature) {
    pipeline(
        stages, tokens.tokens,
        [&](typename T::Stage& to, int first) {
          stage<kDepth, Slice::kFeatures>(to.tokens, tokens.from(first, feature));
        },
        [&](const typename T::Stage& from, int first) {
          multiply(patch.sums, weights_from(first),
                   typename Slice::Tokens{from.tokens, column_thread()});
        });
    finish(patch, feature);
  };
  using Wide = Patch<Real, T::kEach, Weights>;
  using Narrow = Patch<Real, T::kVector, Weights>;
  int feature = 0;
#pragma unroll 1
  for (; tokens.width - feature > Narrow::kFeatures; feature += Wide::kFeatures) {
    slice(Wide{}, feature);
  }
  if (feature < tokens.width) slice(Narrow{}, feature);
}

// `result[row] = combine(row, result[row], sum of weights[column][row] * columns[column])`.
// The weights must be finite up to the end of the last step.
template <class Real, class Combine>
__device__ __forceinline__ void sum_over_columns(const Slab<Real>& result,
                                                 const typename Tile<Real>::Scores& weights,
                                                 const Slab<Real>& columns,
                                                 typename Tile<Real>::Stages& stages,
                                                 Combine combine) {
  using Weights = TermMajor<Real, Tile<Real>::kRowsPitch, kRowThreads>;
  weighted_sums(
      [&](int first) { return Weights{&weights.at[first], row_thread()}; }, columns, stages,
      [&](const auto& patch, int feature) { patch.update(result.from(0, feature), combine); });
}

// `result[column] += factor * sum of weights[column][row] * rows[row]`, atomically.
template <class Real>
__device__ __forceinline__ void sum_over_rows(const Slab<Real>& result,
                                              const typename Tile<Real>::Scores& weights,
                                              const Slab<Real>& rows,
                                              typename Tile<Real>::Stages& stages, Real factor) {
  using T = Tile<Real>;
  using Weights = IndexMajor<Real, T::kRowsPitch, kRowThreads>;
  static_assert(T::kColumns % T::kRows == 0);
#pragma unroll 1
  for (int column = 0; column < result.tokens; column += T::kRows) {
    weighted_sums([&](int first) { return Weights{&weights.at[column][first], row_thread()}; },
                  rows, stages,
                  [&](const auto& patch, int feature) {
                    patch.contribute(result.from(column, feature), factor);
                  });
  }
}

}  // namespace jaxflash::cuda::exact
