// The steps of a block's one item. Every warp works them out for itself, 32 tiles at a time.
#pragma once

#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/tile/item_tiles.cuh"

namespace jaxflash::cuda {

template <Side kSide, int kRows, int kColumns, bool kGeneral, bool kPaged = false>
class TileIterator {
 public:
  JAXFLASH_DEVICE TileIterator(const Mask& mask, const Plan& plan, const Schedule& schedule)
      : mask_(mask),
        plan_(plan),
        schedule_(schedule),
        item_(kPaged ? schedule.locate_queries<kRows>(plan, blockIdx.x)
                     : schedule.locate<kSide, kRows>(blockIdx.x)) {}

  JAXFLASH_DEVICE const TileCoord& item() const { return item_; }

  // After the last one, a step with `kStop`. None has `kFirst` or `kLast`.
  JAXFLASH_DEVICE Step next() {
    while (waiting_ == 0) {
      if (index_ == 0 && !start_run()) return {item_, Step::kStop};
      classify_more();
    }
    const unsigned found = __shfl_sync(kAllLanes, own_, __ffs(waiting_) - 1);
    waiting_ &= waiting_ - 1;
    return {tile(found / kFlagValues * kWarpRows + phase()), static_cast<int>(found % kFlagValues)};
  }

 private:
  using Tiles = ItemTiles<kSide, kRows, kColumns, kGeneral, kPaged>;
  static constexpr unsigned kFlagValues = Step::kStop;

  JAXFLASH_DEVICE TileCoord tile(int column) const {
    return {item_.b, item_.head + (kSide == Side::kKeys ? run_ : 0), item_.row, column};
  }

  JAXFLASH_DEVICE bool start_run() {
    if constexpr (kIsInvariant) {
      run_ = Tiles::next_phase(mask_, plan_, item_, run_ + 1);
      return run_ < kColumns;
    } else {
      return ++run_ != (kSide == Side::kKeys ? schedule_.query_heads : 1);
    }
  }

  JAXFLASH_DEVICE int phase() const { return kIsInvariant ? run_ : 0; }

  JAXFLASH_DEVICE void classify_more() {
    const Reach reach = Tiles::reach_of(mask_, plan_, afresh(item_), phase());
    const Tiles tiles(plan_, reach);
    const int index = index_ + lane_index();
    const int column = tiles.column_of(index);
    const int flags = index < tiles.count()
                          ? Tiles::classify(mask_, plan_, reach, afresh(tile(column)))
                          : Step::kStop;
    own_ = (column - phase()) / kWarpRows * kFlagValues + flags;
    waiting_ = __ballot_sync(kAllLanes, flags != Step::kStop);
    index_ = index_ + kWarpSize < tiles.count() ? index_ + kWarpSize : 0;
  }

  const Mask& mask_;
  const Plan& plan_;
  const Schedule& schedule_;
  TileCoord item_;
  int run_ = -1;          // of tiles: its phase, or its head among those that the item sums over
  int index_ = 0;         // of the first tile that is still to be classified, or 0 after the last
  unsigned waiting_ = 0;  // the lanes whose tiles are still to be visited
  unsigned own_ = 0;      // this lane's tile: its column and flags
};

// Hides what a band of queries does not see in a step.
template <bool kGeneral, bool kPaged = false, int kColumns>
JAXFLASH_DEVICE void hide(const Mask& mask, const Plan& plan, TileCoord coord, int flags,
                          Fragment<kColumns>& scores, float filler = -INFINITY) {
  if (!(flags & Step::kPartial)) return;
  coord = afresh(coord);
  const WarpSpans spans = WarpSpans::of<Side::kQueries>(mask, plan, coord);
  visible_in<Side::kQueries, kColumns, kGeneral, kPaged>(mask, plan, spans, coord, flags)
      .fill_others(scores, filler);
}

}  // namespace jaxflash::cuda
