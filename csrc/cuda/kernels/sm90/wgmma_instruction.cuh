// The `wgmma` instruction, in each width and type that a kernel uses.
#pragma once

#include "cuda/kernels/common/elements.cuh"

namespace jaxflash::cuda::sm90 {

// Which way through a factor in shared memory a product sums. FP8 has only the first.
enum Along : int { kAlongWidth, kAlongRows };

// `from_shared(sums, accumulate, left, right)` takes two descriptors, and `from_registers` four
// words in place of the first.
template <class Element, int kColumns, Along kAlong = kAlongWidth, Along kLeftAlong = kAlong>
struct Wgmma;

// Inline PTX must name each of its registers.
#define JAXFLASH_FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define JAXFLASH_SIXTEEN(i) \
  JAXFLASH_FOUR(i), JAXFLASH_FOUR(i + 4), JAXFLASH_FOUR(i + 8), JAXFLASH_FOUR(i + 12)
#define JAXFLASH_NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define JAXFLASH_NAMES_32 JAXFLASH_NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define JAXFLASH_NAMES_48 JAXFLASH_NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define JAXFLASH_NAMES_64 JAXFLASH_NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define JAXFLASH_NAMES_72 JAXFLASH_NAMES_64 ", %32, %33, %34, %35"
#define JAXFLASH_NAMES_80 JAXFLASH_NAMES_72 ", %36, %37, %38, %39"
#define JAXFLASH_NAMES_96 JAXFLASH_NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define JAXFLASH_NAMES_104 JAXFLASH_NAMES_96 ", %48, %49, %50, %51"
#define JAXFLASH_NAMES_128 \
  JAXFLASH_NAMES_104 ", %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define JAXFLASH_NAMES_136 JAXFLASH_NAMES_128 ", %64, %65, %66, %67"
#define JAXFLASH_NAMES_160 \
  JAXFLASH_NAMES_136 ", %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define JAXFLASH_NAMES_192 \
  JAXFLASH_NAMES_160       \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define JAXFLASH_NAMES_200 JAXFLASH_NAMES_192 ", %96, %97, %98, %99"
#define JAXFLASH_NAMES_256                                                                   \
  JAXFLASH_NAMES_192                                                                         \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, " \
  "%111, %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, "     \
  "%125, %126, %127"
#define JAXFLASH_SUMS_16 JAXFLASH_FOUR(0), JAXFLASH_FOUR(4)
#define JAXFLASH_SUMS_32 JAXFLASH_SIXTEEN(0)
#define JAXFLASH_SUMS_48 JAXFLASH_SUMS_32, JAXFLASH_FOUR(16), JAXFLASH_FOUR(20)
#define JAXFLASH_SUMS_64 JAXFLASH_SUMS_48, JAXFLASH_FOUR(24), JAXFLASH_FOUR(28)
#define JAXFLASH_SUMS_72 JAXFLASH_SUMS_64, JAXFLASH_FOUR(32)
#define JAXFLASH_SUMS_80 JAXFLASH_SUMS_72, JAXFLASH_FOUR(36)
#define JAXFLASH_SUMS_96 JAXFLASH_SUMS_80, JAXFLASH_FOUR(40), JAXFLASH_FOUR(44)
#define JAXFLASH_SUMS_104 JAXFLASH_SUMS_96, JAXFLASH_FOUR(48)
#define JAXFLASH_SUMS_128 JAXFLASH_SUMS_104, JAXFLASH_FOUR(52), JAXFLASH_FOUR(56), JAXFLASH_FOUR(60)
#define JAXFLASH_SUMS_136 JAXFLASH_SUMS_128, JAXFLASH_FOUR(64)
#define JAXFLASH_SUMS_160 JAXFLASH_SUMS_136, JAXFLASH_FOUR(68), JAXFLASH_FOUR(72), JAXFLASH_FOUR(76)
#define JAXFLASH_SUMS_192 JAXFLASH_SUMS_160, JAXFLASH_SIXTEEN(80)
#define JAXFLASH_SUMS_200 JAXFLASH_SUMS_192, JAXFLASH_FOUR(96)
#define JAXFLASH_SUMS_256 JAXFLASH_SUMS_192, JAXFLASH_SIXTEEN(96), JAXFLASH_SIXTEEN(112)

#define JAXFLASH_PRODUCT(columns, types, accumulate) \
  "{ .reg .pred p; setp.ne.b32 p, %" #accumulate     \
  ", 0; wgmma.mma_async.sync.aligned.m64n" #columns types " {" JAXFLASH_NAMES_##columns "}, "

// `a` to `g` are the numbers of the operands after the sums.
#define JAXFLASH_WGMMA_OF(Element, types, shared_along, register_along, columns, a, b, c, d, e, f) \
  template <Along kAlong, Along kLeftAlong>                                                        \
  struct Wgmma<Element, columns, kAlong, kLeftAlong> {                                             \
    JAXFLASH_DEVICE static void from_shared(float* sums, bool accumulate, uint64_t left,           \
                                            uint64_t right) {                                      \
      asm volatile(                                                                                \
          JAXFLASH_PRODUCT(columns, types, c) "%" #a ", %" #b ", p, 1, 1" shared_along "; }"       \
          : JAXFLASH_SUMS_##columns                                                                \
          : "l"(left), "l"(right), "r"(int{accumulate}), "n"(int{kAlong}), "n"(int{kLeftAlong}));  \
    }                                                                                              \
    JAXFLASH_DEVICE static void from_registers(float* sums, bool accumulate, const uint32_t* left, \
                                               uint64_t right) {                                   \
      asm volatile(JAXFLASH_PRODUCT(columns, types, f) "{%" #a ", %" #b ", %" #c ", %" #d          \
                                                       "}, %" #e ", p, 1, 1" register_along "; }"  \
                   : JAXFLASH_SUMS_##columns                                                       \
                   : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right),           \
                     "r"(int{accumulate}), "n"(int{kAlong}));                                      \
    }                                                                                              \
  };

#define JAXFLASH_WGMMA(columns, a, b, c, d, e, f, g)                                             \
  JAXFLASH_WGMMA_OF(__nv_bfloat16, "k16.f32.bf16.bf16", ", %" #e ", %" #d, ", %" #g, columns, a, \
                    b, c, d, e, f)                                                               \
  JAXFLASH_WGMMA_OF(__half, "k16.f32.f16.f16", ", %" #e ", %" #d, ", %" #g, columns, a, b, c, d, \
                    e, f)                                                                        \
  JAXFLASH_WGMMA_OF(Float8, "k32.f32.e4m3.e4m3", "", "", columns, a, b, c, d, e, f)

JAXFLASH_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
JAXFLASH_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
JAXFLASH_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
JAXFLASH_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
JAXFLASH_WGMMA(72, 36, 37, 38, 39, 40, 41, 42)
JAXFLASH_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
JAXFLASH_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
JAXFLASH_WGMMA(104, 52, 53, 54, 55, 56, 57, 58)
JAXFLASH_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
JAXFLASH_WGMMA(136, 68, 69, 70, 71, 72, 73, 74)
JAXFLASH_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
JAXFLASH_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
JAXFLASH_WGMMA(200, 100, 101, 102, 103, 104, 105, 106)
JAXFLASH_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)

// Before products whose registers other instructions have used.
JAXFLASH_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int kPending>
JAXFLASH_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Ends a group of products, which is waited for as one. ptxas can hand a running product's
// registers to something else. If it does so at run time, the kernel is compiled with no overlap.
JAXFLASH_DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#ifdef JAXFLASH_SERIAL_PRODUCTS
  wgmma_wait<0>();
#endif
}

}  // namespace jaxflash::cuda::sm90
