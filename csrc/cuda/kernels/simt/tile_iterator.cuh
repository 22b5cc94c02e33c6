// Which tiles of columns a block visits.
#pragma once

#include "core/call.h"
#include "cuda/kernels/common/step.cuh"
#include "cuda/kernels/simt/tile.cuh"

namespace jaxflash::cuda::simt {

// Columns that a block takes at once.
struct Visit {
  Interval columns;
  bool reads_mask = false;  // whether the mask array hides some of the pairs
  bool is_partial = false;  // whether anything but the rows' intervals may
  int lead = 0;  // with `kIsInvariant`: how many columns come before the first that a row sees

  JAXFLASH_DEVICE int count() const { return columns.end - columns.begin; }
};

// The tiles in which a block's rows may see something. They come in the order that ends at the
// causal diagonal, so that blocks that start together read the same columns together.
template <class Real, Side kRows>
class TileIterator {
 public:
  // Every warp works out the same answer for itself. With `kIsInvariant`, only the tiles of one
  // phase: see `next_phase`.
  JAXFLASH_DEVICE TileIterator(const Mask& mask, const Plan& plan, int b, int first_row,
                               int phase = 0)
      : mask_(mask), plan_(plan), b_(b) {
    int end = first_row;
    int low = kMaxAxis;
    int high = 0;
#pragma unroll 1
    for (int row = first_row + threadIdx.x % kWarpSize; row < first_row + T::kRows;
         row += kWarpSize) {
      const RowSpan span = plan.span<kRows>(mask, b, row);
      const Interval columns = span.columns;
      if (columns.empty()) continue;
      end = row + 1;
      if (kIsInvariant && span.origin % T::kColumns != phase) continue;
      low = smaller(low, columns.begin);
      high = larger(high, columns.end);
    }
    rows_ = {first_row, __reduce_max_sync(kAllLanes, end)};
    columns_ = {__reduce_min_sync(kAllLanes, low), __reduce_max_sync(kAllLanes, high)};
    if (kIsInvariant && !columns_.empty()) lead_ = (columns_.begin - phase) % T::kColumns;
    columns_.begin -= lead_;
  }

  // Up to the last that sees something. Neither these nor any visit's columns include padding.
  JAXFLASH_DEVICE Interval rows() const { return rows_; }

  // A visit with no columns marks the end.
  JAXFLASH_DEVICE Visit first(int head) const {
    const int tiles = ceil_div(columns_.end - columns_.begin, T::kColumns);
    return seek(head, columns_.begin + (kStep > 0 ? 0 : (tiles - 1) * T::kColumns));
  }
  JAXFLASH_DEVICE Visit after(int head, const Visit& visit) const {
    return seek(head, visit.columns.begin + kStep);
  }

 private:
  using T = Tile<Real>;
  static constexpr int kStep = kRows == Side::kQueries ? T::kColumns : -T::kColumns;

  JAXFLASH_DEVICE Visit seek(int head, int begin) const {
    // Not `columns_.contains(begin)`: nvcc 13.0 ends `for (i = a; a <= i && i < b; i += 128)` after
    // its first pass.
    for (; kStep > 0 ? begin < columns_.end : begin >= columns_.begin; begin += kStep) {
      const Interval columns{begin, smaller(begin + T::kColumns, columns_.end)};
      const Interval queries = kRows == Side::kQueries ? rows_ : columns;
      const Interval keys = kRows == Side::kQueries ? columns : rows_;
      int flags = 0;
      if (add_mask_flags<true>(mask_, plan_, {b_, head}, queries, keys, mask_.queries.segments,
                               flags)) {
        return {columns, (flags & Step::kReadMask) != 0, (flags & Step::kPartial) != 0,
                kIsInvariant && begin == columns_.begin ? lead_ : 0};
      }
    }
    return {};
  }

  const Mask& mask_;
  const Plan& plan_;
  int b_;
  Interval rows_;
  Interval columns_;
  int lead_ = 0;
};

}  // namespace jaxflash::cuda::simt
