// Which rows a block owns, and which tiles of columns it visits.
#pragma once

#include "core/call.h"
#include "cuda/exact/tile.cuh"
#include "cuda/runtime.h"
#include "cuda/tile/plan.cuh"

namespace jaxflash::cuda::exact {

struct Assignment {
  int b;
  int head;
  int first_row;
};

// Blocks start in bands of heads: few enough to share their columns in L2, and enough to fill the
// GPU twice. In a band, the tiles that are longest under a causal mask come first.
template <class Real, Side kRows>
class Grid {
 public:
  Grid(const Attention& attention, int heads, const Device& device)
      : heads_(heads),
        tiles_(ceil_div(attention.mask.tokens<kRows>().count, Tile<Real>::kRows)),
        planes_(int64_t{attention.shape.batch} * heads),
        band_(larger(1, kBandBlocks * device.multiprocessors / tiles_)) {}

  int64_t blocks() const { return planes_ * tiles_; }

  __device__ __forceinline__ Assignment assignment() const {
    const int index = gridDim.x - 1 - blockIdx.x;  // From the end, so that the last band is whole.
    const int first_plane = index / (band_ * tiles_) * band_;
    const int members = smaller(band_, static_cast<int>(planes_) - first_plane);
    const int within = index % (band_ * tiles_);
    const int plane = first_plane + within % members;
    const int tile = kRows == Side::kQueries ? within / members : tiles_ - 1 - within / members;
    return {plane / heads_, plane % heads_, tile * Tile<Real>::kRows};
  }

 private:
  static constexpr int kBandBlocks = 4;  // for each multiprocessor

  int heads_;
  int tiles_;
  int64_t planes_;
  int band_;
};

// Columns that a block takes at once.
struct Visit {
  Interval columns;
  bool reads_mask = false;  // whether the mask array hides some of the pairs

  __device__ __forceinline__ int count() const { return columns.end - columns.begin; }
};

// The tiles in which a block's rows may see something. They come in the order that ends at the
// causal diagonal, so that blocks that start together read the same columns together.
template <class Real, Side kRows>
class Walk {
 public:
  // Every warp works out the same answer for itself.
  __device__ __forceinline__ Walk(const Mask& mask, const Plan& plan, int b, int first_row)
      : mask_(mask), plan_(plan), b_(b) {
    int end = first_row;
    int low = kMaxAxis;
    int high = 0;
#pragma unroll 1
    for (int row = first_row + threadIdx.x % kWarp; row < first_row + T::kRows; row += kWarp) {
      const Interval columns = plan.span<kRows>(mask, b, row).columns;
      if (columns.empty()) continue;
      end = row + 1;
      low = smaller(low, columns.begin);
      high = larger(high, columns.end);
    }
    rows_ = {first_row, __reduce_max_sync(~0u, end)};
    columns_ = {__reduce_min_sync(~0u, low), __reduce_max_sync(~0u, high)};
  }

  // Up to the last that sees something. Neither these nor any visit's columns include padding.
  __device__ __forceinline__ Interval rows() const { return rows_; }

  // A visit with no columns marks the end.
  __device__ __forceinline__ Visit first(int head) const {
    const int tiles = ceil_div(columns_.end - columns_.begin, T::kColumns);
    return seek(head, columns_.begin + (kStep > 0 ? 0 : (tiles - 1) * T::kColumns));
  }
  __device__ __forceinline__ Visit after(int head, const Visit& visit) const {
    return seek(head, visit.columns.begin + kStep);
  }

 private:
  using T = Tile<Real>;
  static constexpr int kStep = kRows == Side::kQueries ? T::kColumns : -T::kColumns;

  __device__ __forceinline__ Visit seek(int head, int begin) const {
    // Not `columns_.contains(begin)`: nvcc 13.0 ends `for (i = a; a <= i && i < b; i += 128)` after
    // its first pass.
    for (; kStep > 0 ? begin < columns_.end : begin >= columns_.begin; begin += kStep) {
      const Interval columns{begin, smaller(begin + T::kColumns, columns_.end)};
      const Interval queries = kRows == Side::kQueries ? rows_ : columns;
      const Interval keys = kRows == Side::kQueries ? columns : rows_;
      if (mask_.queries.segments &&
          !(plan_.segment_coverage(mask_, b_, queries, keys) & kSomeVisible))
        continue;
      if (!mask_.array.data) return {columns};
      const int coverage = plan_.coverage(mask_.array, b_, head, queries, keys);
      if (coverage & kSomeVisible) return {columns, (coverage & kSomeHidden) != 0};
    }
    return {};
  }

  const Mask& mask_;
  const Plan& plan_;
  int b_;
  Interval rows_;
  Interval columns_;
};

// Kernels add to their results, and leave alone the tokens that see nothing.
template <class Real>
Status clear(const Queue& queue, const Shape& shape, const TokenArray& array) {
  return fill_with_zeros(queue, array.data,
                         sizeof(Real) * shape.batch * array.tokens * array.token_stride());
}

}  // namespace jaxflash::cuda::exact
