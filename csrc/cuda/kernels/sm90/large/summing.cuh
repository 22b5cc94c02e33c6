// A warp of a summing group. It knows of items only what the scoring group posts.
#pragma once

#include "cuda/kernels/sm90/large/storage.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/remainders.cuh"

namespace jaxflash::cuda::sm90::large {

// The weights' rows are always queries, so a block that owns keys sums along those.
template <class Element, Side kSide, class Shared>
class SummingWarp {
 public:
  JAXFLASH_DEVICE SummingWarp(Shared& shared, bool sums_columns, int warp)
      : shared_(shared), uses_{sums_columns}, group_(warp / kGroupWarps) {}

  JAXFLASH_DEVICE void run() {
    for (unsigned notices = 0, step = 0;; ++notices) {
#pragma unroll
      for (auto& sums : sums_) clear(sums);
      Notice notice;
      for (; (notice = take(notices)).kind < Notice::kResult; ++notices, ++step) {
        correct(notice.corrections);
        add(uses_.of_summands(step), notice.kind == Notice::kHalfLateWeights);
        shared_.signals.notice_pipeline.consumer_release(notices);
      }
      if (notice.kind == Notice::kStop) return;
      write(notice.kind, notices);
    }
  }

 private:
  static constexpr int kOwnChunks = kChunks / kSummingGroups;

  // The groups' chunks alternate, so that they come free in order.
  JAXFLASH_DEVICE int chunk_of(int own) const { return own * kSummingGroups + group_; }
  JAXFLASH_DEVICE static int quad() { return threadIdx.x % kGroupThreads / 4; }

  JAXFLASH_DEVICE Notice take(unsigned use) const {
    shared_.signals.notice_pipeline.consumer_wait(use);
    Notice notice = shared_.signals.notices[quad()];
    notice.kind = static_cast<Notice::Kind>(in_uniform_register(notice.kind));
    return notice;
  }

  JAXFLASH_DEVICE void correct(const float (&corrections)[2]) {
    if (__builtin_expect(__all_sync(kAllLanes, corrections[0] == 1 && corrections[1] == 1), true))
      return;
#pragma unroll
    for (auto& sums : sums_) sums.each([&](float& x, int half, int) { x *= corrections[half]; });
  }

  JAXFLASH_DEVICE void add(TileUse summands, bool is_half_late) {
    auto& pipelines = shared_.signals.pipelines[summands.tile];
    const auto start = [&](int own) {
      pipelines[chunk_of(own)].consumer_wait(summands.use);
      pin(sums_[own]);
      start_adding_products<Element, kSide == Side::kKeys ? kAlongRows : kAlongWidth>(
          sums_[own], shared_.tiles.weights,
          shared_.tiles.tiles[summands.tile].chunk(chunk_of(own)));
    };
    const auto release = [&](int own) { pipelines[chunk_of(own)].consumer_release(summands.use); };
    if (is_half_late) {
      start(0);
      finish_products<0>(sums_[0]);
      release(0);
      HalfwayBarrier::wait();
      start(1);
      finish_products<0>(sums_[1]);
    } else {
      start(0);
      start(1);
      finish_products<1>();
      release(0);
      finish_products<0>(sums_[0], sums_[1]);
    }
    release(1);
  }

  JAXFLASH_DEVICE void write(Notice::Kind kind, unsigned use) {
    const RowTargets& targets = shared_.tiles.targets[quad()];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      void* const row = targets.rows[half];
      int8_t* const remainders = targets.remainders[half];
      const float factor = targets.factors[half];
      const int width = row ? targets.width : 0;
      if (half == 1) {
        __syncwarp();
        shared_.signals.notice_pipeline.consumer_release(use);
      }
#pragma unroll
      for (int own = 0; own < kOwnChunks; ++own) {
        const int first = chunk_of(own) * kChunkWidth;
        if (Shared::kSplitsKeys && kind == Notice::kPartialResult) {
          store_floats(sums_[own], half, factor, static_cast<float*>(row) + first, width - first);
          continue;
        }
        store_row(sums_[own], half, factor, static_cast<Element*>(row) + first, width - first);
        if (Shared::kHasRemainders && __any_sync(kAllLanes, remainders != nullptr)) {
          store_row_remainders<Element>(sums_[own], half, factor, remainders + first,
                                        width - first);
        }
      }
    }
  }

  JAXFLASH_DEVICE static void store_floats(const Fragment<kChunkWidth>& sums, int half,
                                           float factor, float* row, int width) {
#pragma unroll
    for (int slot = 0; slot < Fragment<kChunkWidth>::kSlots; slot += 2) {
      if (slot_column(slot) >= width) break;
      *reinterpret_cast<float2*>(row + lane_column() + slot_column(slot)) = {
          sums(half, slot) * factor, sums(half, slot + 1) * factor};
    }
    __syncwarp();
  }

  Shared& shared_;
  const TileUses<Shared::kTiles> uses_;
  const int group_;
  Fragment<kChunkWidth> sums_[kOwnChunks];
};

}  // namespace jaxflash::cuda::sm90::large
