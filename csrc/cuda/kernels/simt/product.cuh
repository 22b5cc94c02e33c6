// The two matrix products of attention, on the FMA units: tokens by tokens into scores, and scores
// by tokens into a result. Every thread of the block must call them together.
#pragma once

#include <cmath>

#include "cuda/kernels/simt/stage.cuh"
#include "cuda/kernels/simt/tile.cuh"

namespace jaxflash::cuda::simt {

// A thread's place in the grid. A warp is 4 by 8, and lanes that differ in bit 0 share a row while
// those that differ in bit 1 share a column: then a 16-byte load of either operand takes two passes
// through shared memory rather than four.
struct TileCoord {
  int row;
  int column;

  JAXFLASH_DEVICE explicit TileCoord(unsigned thread = fresh_thread_index())
      : row((thread >> 1 & 1) | (thread >> 3 & 2) | (thread >> 6 << 2)),
        column((thread & 1) | (thread >> 1 & 6) | (thread >> 2 & 8)) {}
};

// An operand in shared memory as `[term][index]`. Each of `kSharers` threads takes whole vectors of
// indices in turn.
template <class Real, int kPitch, int kSharers>
struct TermMajor {
  static constexpr int kVector = Vector<Real>::kSize;
  const Real (*data)[kPitch];
  int thread;

  // The index of a thread's `n`th element.
  JAXFLASH_DEVICE static int index(int thread, int n) {
    return (n / kVector * kSharers + thread) * kVector + n % kVector;
  }

  template <int kCount>
  JAXFLASH_DEVICE void read(int term, Real (&to)[kVector][kCount]) const {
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

  JAXFLASH_DEVICE static int index(int thread, int n) { return n * kSharers + thread; }

  template <int kCount>
  JAXFLASH_DEVICE void read(int term, Real (&to)[kVector][kCount]) const {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      const auto loaded =
          reinterpret_cast<const Vector<Real>&>(data[index(thread, n) * kPitch + term]);
#pragma unroll
      for (int k = 0; k < kVector; ++k) to[k][n] = loaded.at[k];
    }
  }
};

// One step of `sums += left * right`, which calls `meanwhile()` once its first loads are under way.
// Terms are added in order, so a dot product has the same bits whichever of its tokens is the row.
template <class Real, int kHeight, int kWidth, class Left, class Right, class Meanwhile>
JAXFLASH_DEVICE void multiply(Real (&sums)[kHeight][kWidth], Left left, Right right,
                              Meanwhile meanwhile) {
  constexpr int kVector = Vector<Real>::kSize;
#pragma unroll
  for (int term = 0; term < kDepth; term += kVector) {
    Real lefts[kVector][kHeight];
    Real rights[kVector][kWidth];
    left.read(term, lefts);
    right.read(term, rights);
    if (term == 0) meanwhile();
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
template <class Real, int kRun, class AnySlab>
JAXFLASH_DEVICE void dot_products(typename Tile<Real>::Scores& scores, const Slab<Real, kRun>& rows,
                                  const AnySlab& columns, typename Tile<Real>::Stages& stages) {
  using T = Tile<Real>;
  using Columns = IndexMajor<Real, T::kDepthPitch, kColumnThreads>;
  using Rows = TermMajor<Real, T::kRowsPitch, kRowThreads>;
  const TileCoord coord;
  Real sums[T::kEach][T::kEach] = {};
  // The rows are transposed on the way. A warp takes eight features of four of them: whole sectors,
  // and no bank twice.
  Feed<Slab<Real, 1>, T::kRows, kDepth, Along::kFeatures, 8> row_feed(rows.by_feature());
  Feed<AnySlab, T::kColumns, kDepth, Along::kFeatures> column_feed(columns);
  pipeline(
      stages, rows.width,
      [&](typename T::Stage& to) {
        row_feed.start([&](int row, int term) { return &to.features.rows[term][row]; });
        column_feed.start([&](int column, int term) { return &to.features.columns[column][term]; });
      },
      [&](const typename T::Stage& from, int, auto meanwhile) {
        multiply(sums, Columns{from.features.columns[0], coord.column},
                 Rows{from.features.rows, coord.row}, meanwhile);
      });
#pragma unroll
  for (int i = 0; i < T::kEach; ++i) {
#pragma unroll
    for (int j = 0; j < T::kEach; ++j) {
      // Adding zero moves each sum into the store's registers. Left there throughout the loop, it
      // would share a register bank with its factor.
      scores.at[Columns::index(coord.column, i)][Rows::index(coord.row, j)] = sums[i][j] + 0;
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

  // Calls `take(i, j, token, address)` for the first sum of each run that lies inside `result`.
  template <int kRun, class Take>
  JAXFLASH_DEVICE static void each(const Slab<Real, kRun>& result, Take take) {
    const TileCoord coord;
    const int token = Weights::index(coord.row, 0);
    const Slab<Real, kRun> own = result.from(token, Tokens::index(coord.column, 0));
#pragma unroll
    for (int i = 0; i < kHeight; ++i) {
#pragma unroll
      for (int j = 0; j < kWidth; j += kRun) {
        const Slab<Real, kRun> rest = own.from(Weights::index(0, i), Tokens::index(0, j));
        if (rest.tokens > 0 && rest.width > 0) take(i, j, token + Weights::index(0, i), rest.data);
      }
    }
  }

  // `result = combine(token, result, sum)`, where no other block writes. An element always falls to
  // the same thread, so this needs no barrier.
  template <int kRun, class Combine>
  JAXFLASH_DEVICE void update(const Slab<Real, kRun>& result, Combine combine) const {
    using Run = Vector<Real, kRun>;
    // All the loads come first, so that their latency is paid once.
    Run old[kHeight][kWidth / kRun] = {};
    each(result, [&](int i, int j, int, Real* address) {
      old[i][j / kRun] = *reinterpret_cast<const Run*>(address);
    });
    each(result, [&](int i, int j, int token, Real* address) {
      Run run = old[i][j / kRun];
#pragma unroll
      for (int e = 0; e < kRun; ++e) run.at[e] = combine(token, run.at[e], sums[i][j + e]);
      *reinterpret_cast<Run*>(address) = run;
    });
  }

  // `result += factor * sum`, where other blocks add too.
  template <int kRun>
  JAXFLASH_DEVICE void contribute(const Slab<Real, kRun>& result, Real factor) const {
    each(result, [&](int i, int j, int, Real* address) {
      Vector<Real, kRun> run;
#pragma unroll
      for (int e = 0; e < kRun; ++e) run.at[e] = factor * sums[i][j + e];
      add_atomically(address, run);
    });
  }
};

// Sums `tokens` under the weights that `weights_from(first, thread)` gives for the tokens from
// `first` on, a slice of the features at a time, and hands each to `finish(patch, first_feature)`.
template <class Real, class AnySlab, class WeightsFrom, class Finish>
JAXFLASH_DEVICE void weighted_sums(WeightsFrom weights_from, const AnySlab& tokens,
                                   typename Tile<Real>::Stages& stages, Finish finish) {
  using T = Tile<Real>;
  using Weights = decltype(weights_from(0, 0));
  const auto slice = [&]<class Slice>(Slice patch, int feature) {
    const TileCoord coord;
    Feed<AnySlab, kDepth, Slice::kFeatures, Along::kTokens> feed(tokens.from(0, feature));
    pipeline(
        stages, tokens.tokens,
        [&](typename T::Stage& to) {
          feed.start([&](int term, int index) { return &to.tokens[term][index]; });
        },
        [&](const typename T::Stage& from, int first, auto meanwhile) {
          multiply(patch.sums, weights_from(first, coord.row),
                   typename Slice::Tokens{from.tokens, coord.column}, meanwhile);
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
// The weights must be finite up to the end of the last step. The product's first barrier publishes
// them, and whatever `combine` reads.
template <class Real, int kRun, class AnySlab, class Combine>
JAXFLASH_DEVICE void sum_over_columns(const Slab<Real, kRun>& result,
                                      const typename Tile<Real>::Scores& weights,
                                      const AnySlab& columns, typename Tile<Real>::Stages& stages,
                                      Combine combine) {
  using Weights = TermMajor<Real, Tile<Real>::kRowsPitch, kRowThreads>;
  weighted_sums<Real>(
      [&](int first, int thread) { return Weights{&weights.at[first], thread}; }, columns, stages,
      [&](const auto& patch, int feature) { patch.update(result.from(0, feature), combine); });
}

// `result[column] += factor * sum of weights[column][row] * rows[row]`, atomically.
template <class Real, int kRun>
JAXFLASH_DEVICE void sum_over_rows(const Slab<Real, kRun>& result,
                                   const typename Tile<Real>::Scores& weights,
                                   const Slab<Real, kRun>& rows,
                                   typename Tile<Real>::Stages& stages, Real factor) {
  using T = Tile<Real>;
  using Weights = IndexMajor<Real, T::kRowsPitch, kRowThreads>;
  static_assert(T::kColumns % T::kRows == 0);
#pragma unroll 1
  for (int column = 0; column < result.tokens; column += T::kRows) {
    weighted_sums<Real>(
        [&](int first, int thread) { return Weights{&weights.at[column][first], thread}; }, rows,
        stages,
        [&](const auto& patch, int feature) {
          patch.contribute(result.from(column, feature), factor);
        });
  }
}

}  // namespace jaxflash::cuda::simt
