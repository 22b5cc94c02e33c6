// The steps that a block's scheduler has listed for its other warps.
#pragma once

#include "cuda/kernels/common/step.cuh"
#include "cuda/kernels/sm90/pipeline.cuh"

namespace jaxflash::cuda::sm90 {

// Lives in shared memory. The loader may be `kLoaderLead` steps ahead of the oldest step that a
// consumer still reads.
template <int kLoaderLead>
class StepQueue {
 public:
  JAXFLASH_DEVICE void initialize() { pipeline_.initialize(1); }

  // The scheduler's side. A step is committed when the next is found, since only then is it known
  // not to be its item's last.
  class Writer {
   public:
    JAXFLASH_DEVICE explicit Writer(StepQueue& queue) : queue_(queue) {}

    JAXFLASH_DEVICE bool is_item_empty() const { return first_; }

    JAXFLASH_DEVICE void add(Step step) {
      if (!first_) queue_.pipeline_.producer_commit(count_++);
      step.flags |= first_;
      first_ = 0;
      queue_.pipeline_.producer_acquire(count_);
      if (lane_index() == 0) queue_.steps_[count_ % kLength] = step;
    }

    // Adds a step for each lane whose flags are not kStop. `step_of(lane)` gives all but those.
    JAXFLASH_DEVICE void add_from_lanes(int flags, auto step_of) {
      for (unsigned left = __ballot_sync(kAllLanes, flags != Step::kStop); left; left &= left - 1) {
        const int lane = __ffs(left) - 1;
        Step step = step_of(lane);
        step.flags = __shfl_sync(kAllLanes, flags, lane);
        add(step);
      }
    }

    JAXFLASH_DEVICE void end_item() {
      queue_.add_flag(count_, Step::kLast);
      queue_.pipeline_.producer_commit(count_++);
      first_ = Step::kFirst;
    }

    JAXFLASH_DEVICE void stop() {
      queue_.pipeline_.producer_acquire(count_);
      if (lane_index() == 0) queue_.steps_[count_ % kLength] = {{}, Step::kStop};
      queue_.pipeline_.producer_commit(count_);
    }

   private:
    StepQueue& queue_;
    unsigned count_ = 0;
    int first_ = Step::kFirst;
  };

  // The loader's warp. It calls `load(step, contents)`, which waits for the step's buffers to come
  // free, and returns the number of steps.
  template <class Load>
  JAXFLASH_DEVICE unsigned follow(Load load) {
    for (unsigned step = 0;; ++step) {
      const int flags = wait(step);
      if (flags & Step::kStop) return step;
      load(step, Step{coord_of(step), flags, heads_of(step)});
      if (step >= kLoaderLead) pipeline_.consumer_release(step - kLoaderLead);
    }
  }

  // Gives a step's flags, once it is scheduled.
  JAXFLASH_DEVICE int wait(unsigned step) {
    pipeline_.consumer_wait(step);
    return uniform(steps_[step % kLength].flags);
  }

  // For the loader, before it commits a step.
  JAXFLASH_DEVICE void add_flag(unsigned step, int flag) {
    if (lane_index() == 0) steps_[step % kLength].flags |= flag;
  }

  // For a step that the loader has committed.
  JAXFLASH_DEVICE int flags_of(unsigned step) const { return steps_[step % kLength].flags; }

  JAXFLASH_DEVICE TileCoord coord_of(unsigned step) const { return steps_[step % kLength].coord; }
  JAXFLASH_DEVICE int heads_of(unsigned step) const {
    return kIsInvariant ? steps_[step % kLength].heads : 1;
  }

 private:
  static constexpr int kLength = 8;
  static_assert(kLength >= kLoaderLead + 2);

  Step steps_[kLength];
  Pipeline<kLength> pipeline_;  // one use a step, which the loader releases for everyone
};

}  // namespace jaxflash::cuda::sm90
