// The instructions that plain C++ does not reach.
#pragma once

#include "cuda/exact/tile.cuh"

namespace jaxflash::cuda::exact {

template <class Storage>
__device__ __forceinline__ Storage& shared_storage() {
  static_assert(sizeof(Storage) <= kSharedLimit);
  extern __shared__ __align__(16) unsigned char bytes[];
  return *reinterpret_cast<Storage*>(bytes);
}

// `threadIdx.x`, read afresh. The compiler would otherwise work out every product's addresses
// before the loop over tiles, and leave the products too few registers.
__device__ __forceinline__ unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kThreads);
  return index;
}

// Starts a copy from global to shared memory. If not `is_inside`, it reads nothing and writes
// zeros. A step takes only part of a cache line, so L2 is asked to fetch the next steps' too.
template <int kBytes>
__device__ __forceinline__ void start_copy(void* to, const void* from, bool is_inside) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const int bytes = is_inside ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(bytes)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], %2, %3;" ::"r"(address), "l"(from),
                 "n"(kBytes), "r"(bytes)
                 : "memory");
  }
}

// Waits for this thread's copies.
__device__ __forceinline__ void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Hopper adds four floats in one instruction.
#if __CUDA_ARCH__ >= 900
__device__ __forceinline__ void add_atomically(float* to, const Vector<float>& vector) {
  atomicAdd(reinterpret_cast<float4*>(to),
            float4{vector.at[0], vector.at[1], vector.at[2], vector.at[3]});
}
#endif

template <class Real, int kCount>
__device__ __forceinline__ void add_atomically(Real* to, const Vector<Real, kCount>& vector) {
#pragma unroll
  for (int e = 0; e < kCount; ++e) atomicAdd(to + e, vector.at[e]);
}

}  // namespace jaxflash::cuda::exact
