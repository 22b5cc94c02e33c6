// How a warp brings a step's keys or values, whether they are contiguous or paged.
#pragma once

#include "core/call.h"
#include "cuda/kernels/sm90/shared_tile.cuh"
#include "cuda/kernels/tile/item_tiles.cuh"

namespace jaxflash::cuda::sm90 {

// A paged tile arrives in boxes, each from one page, and each of the first lanes finds one.
template <int kColumns>
class KeyReader {
 public:
  JAXFLASH_DEVICE KeyReader(const Attention& attention, const Plan& plan)
      : attention_(attention), pages_(plan.pages), starts_(plan.key_starts) {}

  // Best called before waiting for the tile to come free.
  JAXFLASH_DEVICE void find(const Step& step) {
    const TileCoord& coord = step.coord;
    if (step.flags & Step::kFirst) {
      length_ = attention_.mask.keys.length(coord.b);
      source_ = {starts_ ? SequenceOrigin::of_run(starts_[coord.b], length_)
                         : SequenceOrigin::of(attention_.mask.keys, coord.b),
                 attention_.shape.key_head_of(coord.head)};
    }
    if (gathers()) {
      b_ = coord.b;
      source_.token = coord.column;
      return;
    }
    if (!pages_.tables) {
      source_.token = coord.column;
      return;
    }
    // A box is a run that ends with the context, or is empty.
    const int key = coord.column + box_row();
    const int page = box_row() < kColumns && key < length_ ? pages_.page_of(coord.b, key) : -1;
    source_.origin = page < 0 ? SequenceOrigin::of_run(0, 0)
                              : SequenceOrigin::of_run(pages_.token_of(page, key),
                                                       smaller(length_ - key, box_rows()));
  }

  // `map` describes `array`, of which the tile takes the columns from `column` on.
  template <class Tile, class AnyPipeline>
  JAXFLASH_DEVICE void load(Tile& tile, const TensorMap& map, const TokenArray& array,
                            AnyPipeline& pipeline, unsigned use, int column = 0) const {
    if (gathers()) {
      gather(tile, array, column);
      return pipeline.producer_commit(use);
    }
    if (is_one_box()) {
      return pipeline.producer_commit(use, Tile::kBytes, [&](uint64_t* barrier) {
        tile.load(map, source_, barrier, 0, column);
      });
    }
    pipeline.producer_commit(use, Tile::kBytes, [](uint64_t*) {});
    load_boxes(tile, map, pipeline.barrier(use), column);
  }

 private:
  static constexpr bool kIsPowerOfTwo = (kColumns & (kColumns - 1)) == 0;

  // Other calls with such pages go to the portable kernels, which round differently.
  JAXFLASH_DEVICE bool gathers() const {
    return kIsInvariant && pages_.tables && pages_.size() < kSmallestPage;
  }

  template <class Tile>
  JAXFLASH_DEVICE void gather(Tile& tile, const TokenArray& array, int first_column) const {
#pragma unroll 1
    for (int row = lane_index(); row < kColumns; row += kWarpSize) {
      const int key = source_.token + row;
      const int page = key < length_ ? pages_.page_of(b_, key) : -1;
      const uint16_t* const source =
          array.at<uint16_t>(0, page < 0 ? 0 : pages_.token_of(page, key), source_.head);
#pragma unroll 4
      for (int column = 0; column < Tile::kPanels * Tile::kPanelWidth; column += 8) {
        start_copy<16>(tile.address(row, column), source + first_column + column,
                       page >= 0 && first_column + column < array.width);
      }
    }
    finish_copies();
    fence_proxy();
  }

  // With small pages, this warp's own latency limits the kernel. Lanes' copies would start one
  // after another, whereas two boxes from one lane overlap. Four or eight at once are slower.
  template <class Tile>
  JAXFLASH_DEVICE void load_boxes(Tile& tile, const TensorMap& map, uint64_t* barrier,
                                  int column) const {
    const int rows = box_rows();
    const auto source_of = [&](int box) {
      return TileSource{{__shfl_sync(kAllLanes, source_.origin.token, box),
                         __shfl_sync(kAllLanes, source_.origin.sequence, box), TensorMap::kFar},
                        source_.head,
                        0};
    };
    // Only other widths can have an odd box out. Saying so gains 2% on pages of 16.
    int box = 0;
#pragma unroll 1
    for (; (box + !kIsPowerOfTwo) * rows < kColumns; box += 2) {
      const TileSource sources[] = {source_of(box), source_of(box + 1)};
      if (elected()) {
        tile.load(map, sources[0], barrier, box * rows, column);
        tile.load(map, sources[1], barrier, (box + 1) * rows, column);
      }
    }
    if (!kIsPowerOfTwo && box * rows < kColumns) {
      const TileSource source = source_of(box);
      if (elected()) tile.load(map, source, barrier, box * rows, column);
    }
    __syncwarp();
  }

  JAXFLASH_DEVICE int box_rows() const { return page_box_rows(pages_, kColumns); }
  JAXFLASH_DEVICE int box_row() const { return is_one_box() ? 0 : lane_index() * box_rows(); }
  JAXFLASH_DEVICE bool is_one_box() const {
    return !pages_.tables || (kIsPowerOfTwo && pages_.size() >= kColumns);
  }

  const Attention& attention_;
  const Pages& pages_;
  const int32_t* const& starts_;
  int b_ = 0;
  int length_ = 0;
  TileSource source_{};
};

}  // namespace jaxflash::cuda::sm90
