// How a dQ store warp keeps a `DqOrder`.
//
// Every item walks each of its heads' queries from the last to the first, and the first tile of
// keys tells the others how far it has come. Items are claimed in order, so one waits only for a
// block that is running.
#pragma once

#include "cuda/kernels/common/dq_order.h"
#include "cuda/kernels/common/step.cuh"
#include "cuda/kernels/sm90/bulk_copy.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda::sm90 {

class DqTurns {
 public:
  JAXFLASH_DEVICE DqTurns(const DqOrder& order, const Schedule& schedule, int queries, int writer)
      : order_(order), schedule_(schedule), queries_(queries), writer_(writer) {}

  // Says which step's sums come next.
  JAXFLASH_DEVICE void begin(const Step& step) {
    const TileCoord& coord = step.coord;
    const unsigned head = coord.head / unsigned(schedule_.query_heads);
    if (step.flags & Step::kFirst) {
      head_ = coord.b * schedule_.heads + head;
      stores_ = coord.row == 0;
      seen_ = stores_ ? kEnd : 0;
    }
    const int runs = ceil_div(queries_, kWarpRows);
    position_ = (coord.head - head * schedule_.query_heads + 1) * runs - coord.column / kWarpRows;
  }

  JAXFLASH_DEVICE bool stores() const { return stores_; }

  JAXFLASH_DEVICE void wait() {
    if (seen_ >= position_) return;
    for (look(); seen_ < position_; look()) __nanosleep(40);
  }

  // Best called while the warp has to wait anyway: the next `wait` then often has nothing to do.
  JAXFLASH_DEVICE void look() {
    if (seen_ == kEnd) return;
    int found;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];"
                 : "=r"(found)
                 : "l"(progress_of(lane_index() % DqOrder::kWriters))
                 : "memory");
    seen_ = __reduce_min_sync(kAllLanes, found);
    fence_global_proxy();
  }

  // Once the step's copies have started.
  JAXFLASH_DEVICE void pass(bool is_last) {
    if (!stores_) return;
    await_stores();
    __syncwarp();
    if (lane_index() != 0) return;
    asm volatile("st.release.gpu.global.s32 [%0], %1;" ::"l"(progress_of(writer_)),
                 "r"(is_last ? kEnd : position_)
                 : "memory");
  }

 private:
  static constexpr int kEnd = INT32_MAX;

  JAXFLASH_DEVICE size_t progress_of(int writer) const {
    return __cvta_generic_to_global(order_.progress + head_ * DqOrder::kWriters + writer);
  }

  const DqOrder& order_;
  const Schedule& schedule_;
  const int& queries_;
  const int writer_;
  unsigned head_ = 0;  // across the batch
  bool stores_ = false;
  int position_ = 0;  // in runs of queries, over all of the item's heads
  int seen_ = kEnd;   // the first tile's position
};

// For a call with no order. Even the tests of whether there is one would delay the consumers.
struct NoTurns {
  JAXFLASH_DEVICE static void begin(const Step&) {}
  JAXFLASH_DEVICE static bool stores() { return false; }
  JAXFLASH_DEVICE static void wait() {}
  JAXFLASH_DEVICE static void look() {}
  JAXFLASH_DEVICE static void pass(bool) {}
};

}  // namespace jaxflash::cuda::sm90
