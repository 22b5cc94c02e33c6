// A consumer warp of Hopper's backward kernel for wide heads.
//
// A block owns 80 or 96 keys, whose two gradients fill most of its registers. So each warpgroup
// keeps one of them, and the second runs half a step behind the first:
//
//   the values' group   p = softmax(q k^T)            dv^T += do^T p
//   the keys' group     ds = p * (do v^T - delta)     dk^T += q^T ds
//
// The sums are transposed since a product has 64 rows, but any multiple of 8 columns. Each group
// also takes half of dq += ds k, in patches of 64 columns. The first does so a step late.
#pragma once

#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/sm90/wide_storage.cuh"
#include "cuda/kernels/tile/dq_accumulator.cuh"
#include "cuda/kernels/tile/statistics.cuh"

namespace jaxflash::cuda::sm90 {

template <class Kernel, bool kOwnsValues>
class WideConsumer {
  using Element = typename Kernel::Element;
  using Pairs = Fragment<Kernel::kKeys>;
  using Packed = PackedFragment<Element, Kernel::kKeys>;
  using Patch = Fragment<kGroupRows>;
  static constexpr int kPanels = Kernel::kPanels;
  static constexpr int kFirstPatch = kOwnsValues ? 0 : kPanels / 2;
  static constexpr int kPatches = kOwnsValues ? kPanels / 2 : kPanels - kPanels / 2;

 public:
  JAXFLASH_DEVICE WideConsumer(const WideParameters& parameters, typename Kernel::Shared& shared,
                               int warp)
      : parameters_(parameters), call_(parameters.call), shared_(shared), warp_(warp) {}

  JAXFLASH_DEVICE void run() {
    for (; !(shared_.steps.wait(step_) & Step::kStop); ++item_, ++step_) {
#pragma unroll
      for (Pairs& panel : sums_) clear(panel);
      if constexpr (kOwnsValues) {
        sum_values();
      } else {
        sum_keys();
      }
    }
  }

 private:
  JAXFLASH_DEVICE void sum_values() {
    shared_.key_pipeline.consumer_wait(item_);
    for (;; ++step_) {
      const int flags = share_weights();
      const auto start = [&](Interval panels) {
        shared_.cotangent_pipeline.consumer_wait(step_);
        shared_.weight_pipeline.consumer_wait(step_);
        start_transposed_products<Element>(sums_, shared_.cotangents, shared_.weights, panels);
      };
      const auto release = [&] {
        shared_.cotangent_pipeline.consumer_release(step_);
        shared_.weight_pipeline.consumer_release(step_);
      };
      if (flags & Step::kFirst) {
        start({0, kPanels});
        finish_sums();
        release();
      } else {
        add_patches_around(step_ - 1, start, release);
      }
      if (flags & Step::kLast) break;
    }
    write_sums(call_.value_gradient, 1.0f);
    add_last_patches();
  }

  JAXFLASH_DEVICE void sum_keys() {
    shared_.value_pipeline.consumer_wait(item_);
    for (;; ++step_) {
      const bool is_last = share_gradients() & Step::kLast;
      const auto start = [&](Interval panels) {
        start_transposed_products<Element>(sums_, queries(), shared_.score_gradients, panels);
      };
      add_patches_around(step_, start, [&] {
        shared_.query_pipeline.consumer_release(step_);
        if (is_last) shared_.key_pipeline.consumer_release(item_);
      });
      if (is_last) break;
    }
    write_sums(call_.key_gradient, parameters_.scalars.scale);
  }

  // Each of these two gives the step's flags.
  JAXFLASH_DEVICE int share_weights() {
    Pairs scores;
    shared_.query_pipeline.consumer_wait(step_);
    start_dot_products<Element>(scores, queries(), 0, shared_.keys);
    const int flags = in_uniform_register(shared_.steps.flags_of(step_));
    const TileCoord here = coord(step_);
    QueryStatistics<2> statistics;
    statistics.load(call_, parameters_.delta, here, here.row + row_in_warp(0), 8);
    FragmentBits<Kernel::kKeys> visible;
    if (flags & Step::kPartial) visible = find_visible(afresh(here));
    statistics.settle();
    finish_products<0>(scores);
    restore_probabilities(scores, parameters_.scalars.scale,
                          RowStatistics{statistics, call_, here});
    if (flags & Step::kPartial) visible.fill_others(scores, 0.0f);
    share(scores, shared_.weights, shared_.weight_pipeline,
          [&] { shared_.exact_weights.store(scores, warp_); });
    return flags;
  }

  JAXFLASH_DEVICE int share_gradients() {
    Pairs cotangents;
    shared_.cotangent_pipeline.consumer_wait(step_);
    start_dot_products<Element>(cotangents, shared_.cotangents, 0, shared_.values);
    const int flags = in_uniform_register(shared_.steps.flags_of(step_));
    const TileCoord here = coord(step_);
    QueryStatistics<2> statistics;
    statistics.load(call_, parameters_.delta, here, here.row + row_in_warp(0), 8);
    finish_products<0>(cotangents);
    shared_.cotangent_pipeline.consumer_release(step_);
    if (flags & Step::kLast) shared_.value_pipeline.consumer_release(item_);

    shared_.weight_pipeline.consumer_wait(step_);
    const auto multiply = [&](auto product) {
#pragma unroll
      for (int piece = 0; piece < Kernel::kKeys / 8; ++piece) {
        const float4 four = shared_.exact_weights.pieces[warp_][piece][lane_index()];
        const float weights[] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float& x = cotangents.registers[4 * piece + i];
          x = product(weights[i], x - statistics.deltas[i / 2]);
        }
      }
    };
    if (__builtin_expect(flags & Step::kPartial && parameters_.plan.zeroes_hidden_pairs, false)) {
      multiply([](float weight, float x) { return weight == 0 ? 0.0f : weight * x; });
    } else {
      multiply([](float weight, float x) { return weight * x; });
    }
    pin(cotangents);
    __syncwarp();
    shared_.weight_pipeline.consumer_release(step_);
    share(cotangents, shared_.score_gradients, shared_.gradient_pipeline, [] {});
    return flags;
  }

  JAXFLASH_DEVICE void share(const Pairs& pairs, typename Kernel::PairTile& tile,
                             Pipeline<1>& pipeline, auto store_more) {
    pipeline.producer_acquire(step_);
    store_more();
    tile.template store_transposed<Element>(pairs, warp_ * kWarpRows);
    fence_proxy();
    pipeline.producer_commit(step_);
  }

  JAXFLASH_DEVICE FragmentBits<Kernel::kKeys> find_visible(const TileCoord& here) const {
    const Mask& mask = call_.attention.mask;
    const RowSpan span = parameters_.plan.template span<Side::kQueries>(
        mask, here.b, here.row + lane_index() % kWarpRows);
    const int doubts = __any_sync(kAllLanes, span.has_holes) ? Step::kCompareSegments : 0;
    return visible_in<Side::kQueries, Kernel::kKeys, false, false>(
        mask, parameters_.plan, WarpSpans::of(span.columns), here, doubts);
  }

  // Adds this group's patches of `step`. Each leaves while its share of the sums runs, which
  // `start(panels)` issues. `release()` comes once all products have ended.
  JAXFLASH_DEVICE void add_patches_around(unsigned step, auto start, auto release) {
    shared_.gradient_pipeline.consumer_wait(step);
    float4* run;
#pragma unroll
    for (int i = 0; i < kPatches; ++i) {
      Patch patch;
      start_patch(patch, i);
      start(Interval{2 * i, i + 1 == kPatches ? kPanels : 2 * i + 2});
      if (i == 0) run = run_of(step);
      finish_products<1>(patch);
      if (i + 1 == kPatches) shared_.gradient_pipeline.consumer_release(step);
      send(patch, run, i);
    }
    finish_sums();
    release();
  }

  // With the sums gone there are registers for all at once, so the keys come free sooner.
  JAXFLASH_DEVICE void add_last_patches() {
    Patch patches[kPatches];
    float4* const run = run_of(step_);
    shared_.gradient_pipeline.consumer_wait(step_);
#pragma unroll
    for (int i = 0; i < kPatches; ++i) start_patch(patches[i], i);
    finish_products<0>(patches[0], patches[kPatches - 1]);
    shared_.gradient_pipeline.consumer_release(step_);
    shared_.key_pipeline.consumer_release(item_);
#pragma unroll
    for (int i = 0; i < kPatches; ++i) send(patches[i], run, i);
  }

  JAXFLASH_DEVICE void start_patch(Patch& patch, int index) {
    start_transposed_sum<Element>(patch, shared_.score_gradients, 0, shared_.keys,
                                  kFirstPatch + index);
  }

  JAXFLASH_DEVICE void finish_sums() {
    finish_products<0>();
#pragma unroll
    for (Pairs& panel : sums_) pin(panel);
  }

  JAXFLASH_DEVICE void send(const Patch& patch, float4* run, int index) {
    constexpr int kPieces = kGroupRows / 8;
    const int first = (kFirstPatch + index) * kPieces;
    const int count = run ? clamped(call_.attention.shape.head_size / 8 - first, 0, kPieces) : 0;
    if (count == kPieces) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece)
        add_to_piece(run, first + piece, patch.registers + 4 * piece);
    } else {
#pragma unroll
      for (int piece = 0; piece < kPieces - 1; ++piece) {
        if (piece < count) add_to_piece(run, first + piece, patch.registers + 4 * piece);
      }
    }
  }

  JAXFLASH_DEVICE void write_sums(const TokenArray& result, float factor) {
    const TileCoord item = shared_.steps.coord_of(step_);
    const int head = item.head / parameters_.schedule.query_heads;
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
      if (!kOwnsValues) sums_[panel].each([&](float& x, int, int) { x *= factor; });
      Packed packed;
      packed.assign(sums_[panel]);
      store_columns(packed, result, item.b, head, item.row, panel * kGroupRows + warp_ * kWarpRows);
    }
    __syncwarp();
  }

  // The scheduler's rows are keys, and this warp's are queries.
  JAXFLASH_DEVICE TileCoord coord(unsigned step) const {
    const TileCoord tile = shared_.steps.coord_of(step);
    return {tile.b, tile.head, tile.column + warp_ * kWarpRows, tile.row};
  }

  JAXFLASH_DEVICE float4* run_of(unsigned step) const {
    const TileCoord here = coord(step);
    return accumulator_run(call_, here.b, here.head, here.row);
  }

  JAXFLASH_DEVICE const typename Kernel::QueryTile& queries() const {
    return shared_.queries[step_ % 2];
  }

  const WideParameters& parameters_;
  const BackwardCall& call_;
  typename Kernel::Shared& shared_;
  const int warp_;  // in its group

  Pairs sums_[kPanels];  // the transposed gradient, by panels of the head
  unsigned item_ = 0;
  unsigned step_ = 0;
};

}  // namespace jaxflash::cuda::sm90
