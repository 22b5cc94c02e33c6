// What a warp of the scoring group does in every pass: its dot products, and its notices.
#pragma once

#include "cuda/kernels/sm90/large/storage.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"
#include "cuda/kernels/tile/online_softmax.cuh"

namespace jaxflash::cuda::sm90::large {

// A fragment's rows are queries, whichever side the block owns.
template <class Element, Side kSide, class Shared>
class ScoringWarp {
 public:
  using Weights = PackedFragment<Element, kTokens>;

  JAXFLASH_DEVICE ScoringWarp(Shared& shared, bool sums_columns, Pace pace, int warp)
      : shared_(shared), uses_{sums_columns}, pace_(pace), warp_(warp) {
    clear(weights_);
  }

  // Calls `meanwhile()` once the products have started.
  JAXFLASH_DEVICE void multiply(Scores& scores, unsigned step, auto meanwhile) {
    using Tile = std::decay_t<decltype(shared_.tiles.rows)>;
    const auto [tile, use] = uses_.of_columns(step);
    auto& pipelines = shared_.signals.pipelines[tile];
    const auto release = [&, use = use](int index) {
      if (index >= kChunks || !uses_.sums_columns) pipelines[index].consumer_release(use);
    };
    shared_.tiles.tiles[tile].each_part([&, use = use]<class Part>(Part& columns, int index) {
      const auto& rows = reinterpret_cast<const Part&>(shared_.tiles.rows.chunk(index));
      pipelines[index].consumer_wait(use);
      continue_dot_products<Element>(scores, index > 0, kOwnsKeys ? columns : rows,
                                     kOwnsKeys ? rows : columns);
      if (index == 0) meanwhile();
      if (index == Tile::kParts - 1 && is_due_ && pace_ == Pace::kHalfLate)
        HalfwayBarrier::arrive();
      if (index > 0) {
        finish_products<1>();
        release(index - 1);
      }
      if (index == kChunks - 2 && is_due_ && pace_ == Pace::kLate) send_weights(Notice::kWeights);
    });
    finish_products<0>(scores);
    release(Tile::kParts - 1);
  }

  JAXFLASH_DEVICE void post(const Weights& weights, float correction, float other_correction,
                            bool is_last) {
    weights_ = weights;
    corrections_[0] = correction;
    corrections_[1] = other_correction;
    is_due_ = !is_last && pace_ != Pace::kAtOnce;
    if (!is_due_ || pace_ == Pace::kHalfLate)
      send_weights(is_due_ ? Notice::kHalfLateWeights : Notice::kWeights);
  }

  // After an item's last weights.
  JAXFLASH_DEVICE void post_result(const RowTargets& targets, Notice::Kind kind = Notice::kResult) {
    send({kind}, [&] {
      if (lane_column() == 0) shared_.tiles.targets[quad()] = targets;
    });
  }

  JAXFLASH_DEVICE void stop() {
    send({Notice::kStop}, [] {});
  }

 private:
  static constexpr bool kOwnsKeys = kSide == Side::kKeys;

  JAXFLASH_DEVICE int quad() const { return warp_ * (kWarpSize / 4) + lane_index() / 4; }

  JAXFLASH_DEVICE void send_weights(Notice::Kind kind) {
    send({kind, {corrections_[0], corrections_[1]}}, [&] {
      shared_.tiles.weights.store(weights_, warp_ * kWarpRows);
      fence_proxy();
    });
  }

  JAXFLASH_DEVICE void send(const Notice& notice, auto fill) {
    auto& signals = shared_.signals;
    signals.notice_pipeline.producer_acquire(notices_);
    if (lane_column() == 0) signals.notices[quad()] = notice;
    fill();
    signals.notice_pipeline.producer_commit(notices_++);
  }

  Shared& shared_;
  const TileUses<Shared::kTiles> uses_;
  const Pace pace_;
  const int warp_;
  unsigned notices_ = 0;

  // Those of the step before, until they are posted.
  Weights weights_;
  float corrections_[2] = {};
  bool is_due_ = false;
};

// A scoring warp's softmax. The summing groups do the rescaling.
template <class Element>
class PostedSoftmax : public OnlineSoftmax<Element> {
 public:
  JAXFLASH_DEVICE PostedSoftmax() { clear(weights_); }

  // `drop(weights)` applies dropout.
  template <class Warp>
  JAXFLASH_DEVICE void post(Warp& warp, Scores& scores, float factor, bool is_last, auto drop) {
    Fragment<8> corrections{{1, 1, 1, 1}};
    this->weigh_step(scores, factor, corrections, rounded_sums_, weights_);
    auto kept = weights_;
    drop(kept);
    warp.post(kept, corrections(0, 0), corrections(1, 0), is_last);
  }

  // Adds up the last weights. It must follow each `post` once, and is best hidden under products.
  JAXFLASH_DEVICE void catch_up() {
    pin(weights_);
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      const float2 pair = unpack<Element>(weights_.registers[i]);
      rounded_sums_[i % 2] = __fadd_rn(rounded_sums_[i % 2], pair.x + pair.y);
    }
    // ptxas would put off the additions until they are needed, but for this.
    for (float& sum : rounded_sums_) sum = __shfl_sync(kAllLanes, sum, lane_index());
  }

  JAXFLASH_DEVICE float unrounding(int half) const {
    return OnlineSoftmax<Element>::unrounding(half, quad_sum(rounded_sums_[half]));
  }

 private:
  PackedFragment<Element, kTokens> weights_;
  float rounded_sums_[2] = {};  // of this lane's share
};

// For a warp's rows from `first_row`, as `store_rows` would write them.
JAXFLASH_DEVICE RowTargets targets_in(const TokenArray& array, const TokenArray& remainders,
                                      const StoredRows& stored, int head, int first_row,
                                      const float (&factors)[2]) {
  RowTargets targets{.factors = {factors[0], factors[1]}, .width = array.width};
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = first_row + row_in_warp(half);
    if (!array.data || row >= stored.count) continue;
    targets.rows[half] = array.at<uint16_t>(stored.batch, stored.first + row, head);
    if (remainders.data)
      targets.remainders[half] = remainders.at<int8_t>(stored.batch, stored.first + row, head);
  }
  return targets;
}

}  // namespace jaxflash::cuda::sm90::large
