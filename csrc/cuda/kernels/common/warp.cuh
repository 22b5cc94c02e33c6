// A warp's lanes, and the words and packets that they hold.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define JAXFLASH_DEVICE __device__ __forceinline__
// For a lambda that may grow too long for the compiler to inline it unasked.
#define JAXFLASH_INLINED __attribute__((always_inline))

namespace jaxflash::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr unsigned kAllLanes = 0xFFFFFFFFu;

JAXFLASH_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// Lane 0's value. The compiler then knows that all lanes agree, and can use uniform registers.
JAXFLASH_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// For a value on which all lanes agree. The instruction has nowhere else to put its result.
JAXFLASH_DEVICE int in_uniform_register(int value) { return __reduce_or_sync(kAllLanes, value); }

JAXFLASH_DEVICE int warp_index() { return uniform(threadIdx.x / kWarpSize); }

// Named barriers, at which so many threads meet. Number 0 is `__syncthreads`'s.
JAXFLASH_DEVICE void synchronize_at(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
JAXFLASH_DEVICE void arrive_at(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

JAXFLASH_DEVICE void prefetch_line(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <class Shared>
JAXFLASH_DEVICE Shared& shared_storage() {
  extern __shared__ __align__(128) std::byte storage[];
  return *reinterpret_cast<Shared*>(storage);
}

// Two 16-bit elements in one register, `low` first in memory.
template <class Element>
JAXFLASH_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<Element, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// Two ones in a register.
template <class Element>
inline constexpr uint32_t kOnes = std::is_same_v<Element, __half> ? 0x3C003C00u : 0x3F803F80u;

// Neighbours in memory that one instruction loads.
template <class Element, int kCount>
struct alignas(sizeof(Element) * kCount) Packet {
  Element elements[kCount];
};

}  // namespace jaxflash::cuda
