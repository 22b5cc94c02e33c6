// Which tiles a block visits.
//
// One warp takes items from the schedule and runs ahead of the others, working out
// which steps see anything and which need masking.
#pragma once

#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/sm90/step_queue.cuh"
#include "cuda/kernels/sm90/tensor_map.h"
#include "cuda/kernels/tile/item_tiles.cuh"

namespace jaxflash::cuda::sm90 {

template <Side kSide, int kRows, int kColumns, int kAlignment, bool kGeneral, bool kPaged,
          int kLoaderLead>
class TileScheduler : public StepQueue<kLoaderLead> {
  using Queue = StepQueue<kLoaderLead>;

 public:
  // The scheduler's warp. It calls `begin(coord)` for each item, well before its first step.
  template <class Begin>
  JAXFLASH_DEVICE void run(const Mask& mask, const Plan& plan, const Schedule& schedule,
                           Begin begin) {
    typename Queue::Writer writer(*this);
    // Blocks that own keys may wait for earlier items, which must not be those of absent blocks.
    const int unclaimed = kSide == Side::kKeys ? 0 : gridDim.x;
    for (int index = kSide == Side::kKeys ? schedule.claim() : blockIdx.x;
         index < (kPaged ? schedule.count(plan) : schedule.items);
         index = schedule.claim() + unclaimed) {
      Step item{kPaged ? schedule.locate_queries<kRows>(plan, index)
                       : schedule.locate<kSide, kRows>(index)};
      if (kIsInvariant && plan.rows_of(mask, item.coord.b).count <= kWarpRows) {
        const int place = item.coord.head % schedule.packed_heads;
        if (place % kWarps != 0) continue;  // An earlier item has this head.
        item.heads = smaller(schedule.packed_heads - place, kWarps);
      }
      begin(item.coord);
      if constexpr (kIsInvariant) {
        for (int phase = -1;
             (phase = Tiles::next_phase(mask, plan, item.coord, phase + 1)) < kColumns;)
          add_tiles(mask, plan, schedule, item, phase, writer);
      } else {
        add_tiles(mask, plan, schedule, item, 0, writer);
      }
      if (writer.is_item_empty()) {  // It gets one step past the last column, which loads zeros.
        item.coord.column =
            round_up(mask.tokens<opposite(kSide)>().count, kPaged ? 256 : kWarpRows);
        item.flags = Step::kPartial;
        writer.add(item);
      }
      writer.end_item();
    }
    writer.stop();
  }

  using Queue::coord_of;
  JAXFLASH_DEVICE TileCoord coord_of(unsigned step, int warp) const {
    return of_warp(coord_of(step), warp, this->heads_of(step));
  }

  // Where a consumer warp's own rows lie in a tile. Those before the first row count as lying after
  // the last, where nothing is read or written.
  JAXFLASH_DEVICE static TileCoord of_warp(TileCoord coord, int warp, int heads = 1) {
    if (kIsInvariant && warp < heads) {
      coord.head += warp;
    } else {
      coord.row += warp * kWarpRows;
    }
    if (can_lead(kRows) && coord.row < 0) coord.row += kMaxAxis + 1;
    return coord;
  }

  // The spans of a consumer warp's rows, which hold for the whole item.
  JAXFLASH_DEVICE WarpSpans spans_of(const Mask& mask, const Plan& plan, unsigned step,
                                     int warp) const {
    return WarpSpans::of<kSide>(mask, plan, coord_of(step, warp));
  }

  // What a consumer warp sees in a partial step.
  JAXFLASH_DEVICE FragmentBits<kColumns> visible(const Mask& mask, const Plan& plan,
                                                 WarpSpans spans, unsigned step, int flags,
                                                 int warp) const {
    return visible_in<kSide, kColumns, kGeneral, kPaged>(mask, plan, spans, coord_of(step, warp),
                                                         flags);
  }

  // Warms L2 with the mask array and the bias, for consumers that read them from global memory.
  JAXFLASH_DEVICE static void prefetch_arrays(const Attention& attention, const Step& step,
                                              bool is_bias_staged = false) {
    if constexpr (kGeneral) {
      const TileCoord& tile = step.coord;
      const auto [queries, keys] = Tiles::rectangle_of(tile);
      if (kPossibleOptions & kBias && attention.score.bias.data && !is_bias_staged) {
        prefetch_bias_tile(attention.score.bias, size_of(attention.score.bias_dtype), tile.b,
                           tile.head, queries, keys);
      }
      if (step.flags & Step::kReadMask) {
        prefetch_bias_tile(attention.mask.array, 1, tile.b, tile.head, queries, keys);
      }
    }
  }

 private:
  using Tiles = ItemTiles<kSide, kRows, kColumns, kGeneral, kPaged>;
  static constexpr int kWarps = kRows / kWarpRows;

  JAXFLASH_DEVICE static void add_tiles(const Mask& mask, const Plan& plan,
                                        const Schedule& schedule, Step step, int phase,
                                        typename Queue::Writer& writer) {
    Reach reach = Tiles::reach_of(mask, plan, step.coord, phase);
    // A tile starts with a box of its own.
    if (kPaged && plan.pages.tables) reach.any.begin &= -page_box_rows(plan.pages, kColumns);
    const Tiles tiles(plan, reach, kAlignment);
    const auto step_of = [&](int index) {
      const bool descends = kSide == Side::kKeys && schedule.descends;
      step.coord.column = tiles.column_of(descends ? tiles.count() - 1 - index : index);
      return step;
    };
    const int heads = kSide == Side::kKeys ? schedule.query_heads : 1;
    for (int head = 0; head < heads; ++head, ++step.coord.head) {
      for (int first = 0; first < tiles.count(); first += kWarpSize) {
        const int index = first + lane_index();  // Each lane classifies one tile.
        const int flags = index < tiles.count()
                              ? Tiles::classify(mask, plan, reach, step_of(index).coord)
                              : Step::kStop;
        writer.add_from_lanes(flags, [&](int lane) { return step_of(first + lane); });
      }
    }
  }
};

}  // namespace jaxflash::cuda::sm90
