// How a product's operands reach shared memory, one step ahead of their use.
#pragma once

#include "cuda/kernels/simt/memory.cuh"
#include "cuda/kernels/simt/tile.cuh"

namespace jaxflash::cuda::simt {

// Which way a product moves through an operand from one step to the next.
enum class Along { kTokens, kFeatures };

// Starts copying the run that lies so far into a slab.
template <class Real, int kRun>
JAXFLASH_DEVICE void start_run(Real* target, const Slab<Real, kRun>& slab, int token, int feature) {
  start_copy<kRun * sizeof(Real)>(shared_address(target), slab.data + token * slab.stride + feature,
                                  token < slab.tokens && feature < slab.width);
}

// A thread's part in copying a slab, `kTokens` by `kFeatures` at a step. It takes a run of features
// at once, and `kAcross` threads share a token.
template <class AnySlab, int kTokens, int kFeatures, Along kAlong,
          int kAcross = kFeatures / AnySlab::kRun>
class Feed {
 public:
  JAXFLASH_DEVICE explicit Feed(const AnySlab& slab)
      : thread_(fresh_thread_index()), rest_(slab.from(token(), feature())) {}

  // Starts this step's copies, each to `target(token, feature)`, and moves on to the next step.
  template <class Target>
  JAXFLASH_DEVICE void start(Target target) {
#pragma unroll
    for (int down = 0; down < kTokens; down += kDown) {
#pragma unroll
      for (int across = 0; across < kFeatures; across += kAcross * kRun) {
        start_run(target(token() + down, feature() + across), rest_, down, across);
      }
    }
    rest_ = kAlong == Along::kTokens ? rest_.from(kTokens, 0) : rest_.from(0, kFeatures);
  }

 private:
  static constexpr int kRun = AnySlab::kRun;
  static constexpr int kDown = kThreads / kAcross;
  static_assert(kTokens % kDown == 0 && kFeatures % (kAcross * kRun) == 0);

  JAXFLASH_DEVICE int token() const { return thread_ / kAcross; }
  JAXFLASH_DEVICE int feature() const { return thread_ % kAcross * kRun; }

  unsigned thread_;
  AnySlab rest_;
};

// Runs a product whose sums have `terms` terms. `fill(stage)` starts the copies of the next step.
// `use(stage, first, fill_other)` computes the step that begins at term `first`, and calls
// `fill_other()` on the way. After the last step that copies only zeros, but it keeps the loop free
// of branches, so that the compiler can spread the copies among the arithmetic.
template <class Stage, class Fill, class Use>
JAXFLASH_DEVICE void pipeline(Stage (&stages)[2], int terms, Fill fill, Use use) {
  __syncthreads();  // Every thread has left the last product's stages.
  fill(stages[0]);
  int full = 0;
  int first = 0;
#pragma unroll 1
  do {
    finish_copies();
    __syncthreads();  // One stage is full, and every thread has left the other.
    use(stages[full], first, [&] { fill(stages[full ^ 1]); });
    full ^= 1;
    first += kDepth;
  } while (first < terms);
  finish_copies();
}

}  // namespace jaxflash::cuda::simt
