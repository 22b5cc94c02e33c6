// How a block's own threads fill and read shared memory.
#pragma once

#include "cuda/kernels/common/warp.cuh"

namespace jaxflash::cuda {

JAXFLASH_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// `threadIdx.x`, read afresh. The compiler would otherwise work out every copy's addresses
// before the loop over tiles, and leave the products too few registers.
template <int kThreads>
JAXFLASH_DEVICE unsigned fresh_thread_index() {
  unsigned index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < kThreads);
  return index;
}

// Starts a copy from global memory. If not `is_inside`, it reads nothing and writes zeros. L2 is
// asked for the bytes around too, which the next copies want.
template <int kBytes>
JAXFLASH_DEVICE void start_copy(uint32_t address, const void* from, bool is_inside) {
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

// The same for 16 bytes that nothing reads again, and that L2 should therefore drop first.
JAXFLASH_DEVICE void start_streaming_copy(uint32_t address, const void* from, bool is_inside) {
#if __CUDA_ARCH__ >= 1000  // ptxas 12.8 to 13.2 leaves the hint's descriptor unwritten there.
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
               "r"(is_inside ? 16 : 0)
               : "memory");
#else
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile(
      "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2, %3;" ::"r"(address),
      "l"(from), "r"(is_inside ? 16 : 0), "l"(policy)
      : "memory");
#endif
}

// Waits for this thread's copies.
JAXFLASH_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// Ends a group of copies, and waits for all but the last `kPending` groups.
JAXFLASH_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kPending>
JAXFLASH_DEVICE void finish_copies_but() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// A warp reads four 8 by 8 matrices, with each lane giving the address of one row.
JAXFLASH_DEVICE void load_matrices(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

JAXFLASH_DEVICE void load_transposed_matrices(uint32_t address, uint32_t (&words)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(address)
               : "memory");
}

// From Hopper on: a warp writes four 8 by 8 matrices, with each lane giving the address of one row.
JAXFLASH_DEVICE void store_matrices(uint32_t address, const uint32_t* words) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

// The same, with each lane giving the address of one column.
JAXFLASH_DEVICE void store_transposed_matrices(uint32_t address, const uint32_t* words) {
  asm volatile(
      "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
      "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
      : "memory");
}

}  // namespace jaxflash::cuda
