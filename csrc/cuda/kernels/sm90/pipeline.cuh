// How a block's warps wait for each other: a tile scheduler, a loader, and warpgroups of consumers.
#pragma once

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/sm90/bulk_copy.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda::sm90 {

inline constexpr int kGroupWarps = 4;
inline constexpr int kGroupThreads = kGroupWarps * kWarpSize;
inline constexpr int kGroupRows = kGroupWarps * kWarpRows;
inline constexpr int kSharedBytes = 227 * 1024;

// For members of shared memory that only some kernels have.
struct Nothing {};

template <bool kNeeded, class Type>
using Optional = std::conditional_t<kNeeded, Type, Nothing>;

// Warpgroup 0 holds the tile scheduler and the loader, and hands its registers to the `kGroups`
// after it. `kTight` gives two consumer groups 8 more each, and may make the others spill.
template <int kGroups, bool kTight = false>
struct WarpRoles {
  static constexpr int kThreads = (1 + kGroups) * kGroupThreads;
  static constexpr int kProducerRegisters = kGroups == 3 ? 32 : kTight ? 24 : 40;
  static constexpr int kConsumerRegisters = kGroups == 3 ? 160 : kTight ? 240 : 232;
  static_assert(kGroups == 2 || kGroups == 3);

  // Calls `schedule()`, `load()`, `assist(0 or 1)` or `consume(warp)`. Consumers count from 0.
  template <class Schedule, class Load, class Assist, class Consume>
  JAXFLASH_DEVICE static void run(const Dependency& dependency, Schedule schedule, Load load,
                                  Assist assist, Consume consume) {
    fence_proxy();
    __syncthreads();  // The barriers are initialised.
    if (await_previous_kernel(dependency)) take(schedule, load, assist, consume);
  }

  // The same for a block that has done those steps itself.
  template <class Schedule, class Load, class Assist, class Consume>
  JAXFLASH_DEVICE static void take(Schedule schedule, Load load, Assist assist, Consume consume) {
    const int warp = warp_index();
    if (warp < kGroupWarps) {
      asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
      if (warp == 0) schedule();
      if (warp == 1) load();
      if (warp >= 2) assist(warp - 2);
    } else {
      asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kConsumerRegisters));
      consume(warp - kGroupWarps);
    }
  }
};

// True in one lane of the warp. Unlike a test of the lane's index, it tells the compiler so.
JAXFLASH_DEVICE bool elected() {
  uint32_t chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// The barriers of a pipeline's stages. Use number `n`, counting from 0, takes stage `n % kStages`.
// Whole warps call every method but `initialize`.
template <int kStages>
class Pipeline {
 public:
  JAXFLASH_DEVICE static unsigned stage(unsigned use) { return use % kStages; }

  JAXFLASH_DEVICE void initialize(int consumer_warps, int producer_warps = 1) {
    for (int i = 0; i < kStages; ++i) {
      initialize_barrier(&full_[i], producer_warps);
      initialize_barrier(&empty_[i], consumer_warps);
    }
  }

  // The producer waits until the consumers have released the buffer's previous use.
  JAXFLASH_DEVICE void producer_acquire(unsigned use) {
    wait(&empty_[stage(use)], parity(use) ^ 1);
  }

  // Then one lane runs `fill(barrier)`, whose copies bring `bytes`. The consumers see them, and
  // whatever the warp wrote to shared memory before.
  template <class Fill>
  JAXFLASH_DEVICE void producer_commit(unsigned use, uint32_t bytes, Fill fill) {
    __syncwarp();
    if (elected()) {
      fill(&full_[stage(use)]);
      arrive_expecting(&full_[stage(use)], bytes);
    }
    __syncwarp();
  }

  // For copies that start before or after that, whose bytes it counts.
  JAXFLASH_DEVICE uint64_t* barrier(unsigned use) { return &full_[stage(use)]; }

  // The same with no copies.
  JAXFLASH_DEVICE void producer_commit(unsigned use) {
    __syncwarp();
    arrive(&full_[stage(use)]);
  }

  JAXFLASH_DEVICE void consumer_wait(unsigned use) { wait(&full_[stage(use)], parity(use)); }

  JAXFLASH_DEVICE void consumer_release(unsigned use) { arrive(&empty_[stage(use)]); }

 private:
  JAXFLASH_DEVICE static unsigned parity(unsigned use) { return use / kStages % 2; }

  // From one lane. With no branch, the compiler knows that the warp stays together.
  JAXFLASH_DEVICE static void arrive(uint64_t* barrier) {
    asm volatile(
        "{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.shared.b64 _, [%0]; }" ::
            "r"(shared_address(barrier))
        : "memory");
  }

  JAXFLASH_DEVICE static void wait(uint64_t* barrier, unsigned parity) {
    while (!try_wait(barrier, parity)) {
    }
  }

  uint64_t full_[kStages];
  uint64_t empty_[kStages];
};

inline constexpr int kFirstGroupBarrier = 4;  // after those of `PingPongBarrier`

// Waits for every thread of a consumer warpgroup.
JAXFLASH_DEVICE void synchronize_group(int group) {
  synchronize_at(kFirstGroupBarrier + group, kGroupThreads);
}

// Whether `condition` holds in every thread of a consumer warpgroup.
JAXFLASH_DEVICE bool group_agrees(int group, bool condition) {
  uint32_t all;
  asm volatile(
      "{ .reg .pred p, q; setp.ne.u32 p, %1, 0; bar.red.and.pred q, %2, %3, p; selp.u32 %0, 1, 0, "
      "q; }"
      : "=r"(all)
      : "r"(uint32_t{condition}), "r"(kFirstGroupBarrier + group), "n"(kGroupThreads));
  return __all_sync(kAllLanes, all);  // which tells the compiler that the lanes agree
}

// Makes warpgroups start their products in turn, so that one's softmax falls under another's
// products. A turn may also guard a buffer that they share.
template <int kGroups>
class PingPongBarrier {
 public:
  JAXFLASH_DEVICE PingPongBarrier(int group, bool enabled)
      : own_(kFirst + group), next_(group + 1 == kGroups ? kFirst : own_ + 1), enabled_(enabled) {
    if (group == kGroups - 1) arrive();
  }
  JAXFLASH_DEVICE ~PingPongBarrier() {
    if (own_ == kFirst) wait();  // Leaves no barrier half-way.
  }

  JAXFLASH_DEVICE void wait() const {
    if (enabled_) synchronize_at(own_, kThreads);
  }
  JAXFLASH_DEVICE void arrive() const {
    if (enabled_) arrive_at(next_, kThreads);
  }

 private:
  static constexpr int kFirst = 1;
  static constexpr int kThreads = 2 * kGroupThreads;  // one group arrives, and one waits

  int own_;
  int next_;
  bool enabled_;
};

}  // namespace jaxflash::cuda::sm90
