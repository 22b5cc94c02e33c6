// The one tile shape of each type, and the views through which tiles are read and written.
//
// A block owns some tokens of one side, its rows, and walks over tiles of the other side's, its
// columns. Nothing that it keeps on chip grows with the head size: operands stream through shared
// memory, and each tile's contribution is added to the result where that lies.
#pragma once

#include "core/mask.h"
#include "core/tensor.h"
#include "cuda/kernels/common/warp.cuh"

namespace jaxflash::cuda::simt {

inline constexpr int kThreads = 128;
// What every GPU since Ampere can give a block.
inline constexpr int kSharedLimit = 99 * 1024;

// In a product the threads form a grid, and each holds two vectors by two of the result.
inline constexpr int kColumnThreads = 16;
inline constexpr int kRowThreads = kThreads / kColumnThreads;
// How many terms of its sums a product takes between barriers.
inline constexpr int kDepth = 16;

// What one instruction moves: by default, the most that it can.
template <class Real, int kCount = 16 / sizeof(Real)>
struct alignas(kCount * sizeof(Real)) Vector {
  static constexpr int kSize = kCount;
  Real at[kSize];
};

// 64 rows by 128 columns in float32, and 32 by 64 in float64.
template <class Real>
struct Tile {
  static constexpr int kVector = Vector<Real>::kSize;
  static constexpr int kEach = 2 * kVector;
  static constexpr int kRows = kRowThreads * kEach;
  static constexpr int kColumns = kColumnThreads * kEach;

  // An odd number of vectors, so that successive lines start in different banks.
  static constexpr int kRowsPitch = kRows + kVector;
  static constexpr int kDepthPitch = kDepth + kVector;

  // A number for each pair of a column and a row.
  struct alignas(16) Scores {
    Real at[kColumns][kRowsPitch];
  };

  // The operands of one step of a product.
  union alignas(16) Stage {
    struct {
      Real rows[kDepth][kRowsPitch];
      Real columns[kColumns][kDepthPitch];
    } features;
    Real tokens[kDepth][kColumns];
  };
  using Stages = Stage[2];
};

// Consecutive tokens of one head. Whatever lies outside reads as zero and is never written.
// A token is a whole number of aligned runs of `kRun` features.
template <class Real, int kRunValue>
struct Slab {
  static constexpr int kRun = kRunValue;

  Real* data;
  int64_t stride;
  int tokens;
  int width;

  JAXFLASH_INLINE static Slab of(const TokenArray& array, int b, int head, Interval range) {
    return {array.at<Real>(b, range.begin, head), array.token_stride(), range.end - range.begin,
            array.width};
  }

  // A run may always be split.
  JAXFLASH_INLINE Slab<Real, 1> by_feature() const { return {data, stride, tokens, width}; }

  // The part from this token and this feature on.
  JAXFLASH_INLINE Slab from(int token, int feature) const {
    return {data + (token * stride + feature), stride, tokens - token, width - feature};
  }
};

}  // namespace jaxflash::cuda::simt
