// The instructions of the copy engine (TMA), and of the barriers that wait for it.
#pragma once

#include "cuda/kernels/common/copy.cuh"
#include "cuda/kernels/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90 {

JAXFLASH_DEVICE void initialize_barrier(uint64_t* barrier, uint32_t arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(barrier)), "r"(arrivals)
               : "memory");
}

// Arrives, and makes the phase wait for copies of so many bytes too.
JAXFLASH_DEVICE void arrive_expecting(uint64_t* barrier, uint32_t bytes) {
  [[maybe_unused]] uint64_t state;
  asm volatile("mbarrier.arrive.expect_tx.release.cta.shared::cta.b64 %0, [%1], %2;"
               : "=l"(state)
               : "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// Waits a short while for the end of a phase.
JAXFLASH_DEVICE bool try_wait(uint64_t* barrier, uint32_t parity) {
  uint32_t has_ended;
  asm volatile(
      "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; "
      "}"
      : "=r"(has_ended)
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
  return has_ended;
}

// Lets the copy engine and the tensor cores see what was written to shared memory.
JAXFLASH_DEVICE void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Orders the copy engine's accesses to global memory with the thread's own.
JAXFLASH_DEVICE void fence_global_proxy() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

JAXFLASH_DEVICE void start_loading_box(void* target, const TensorMap& map, const int32_t (&at)[5],
                                       uint64_t* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.tile.mbarrier::complete_tx::bytes [%0], [%1, "
      "{%2, %3, %4, %5, %6}], [%7];" ::"r"(shared_address(target)),
      "l"(&map), "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]),
      "r"(shared_address(barrier))
      : "memory");
}

// These three join a group, which `commit_stores` ends.
JAXFLASH_DEVICE void start_storing_box(const TensorMap& map, const int32_t (&at)[5],
                                       const void* source) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.tile.bulk_group [%0, {%1, %2, %3, %4, %5}], "
      "[%6];" ::"l"(&map),
      "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "r"(shared_address(source))
      : "memory");
}

JAXFLASH_DEVICE void start_storing(float* target, const float* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(target)),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

JAXFLASH_DEVICE void start_adding(float* target, const float* source, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(target)),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

JAXFLASH_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;"); }

// Until every group has read its source.
JAXFLASH_DEVICE void await_sources() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Until every group has written its target.
JAXFLASH_DEVICE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

}  // namespace jaxflash::cuda::sm90
