// What dispatch.cc asks of the kernel, which is compiled once for each instruction set.
#pragma once

#include "core/call.h"
#include "cpu/parallel.h"
#include "cpu/segments.h"

namespace jaxflash::cpu {

// A block of queries meets one tile of keys at a time. Both begin at multiples of their size, so
// that sums have one order however a call is cut into parts.
inline constexpr int kBlockQueries = 128;
inline constexpr int kTileKeys = 64;

// A box in [B,N,T,S]. Its queries begin at a block and its keys at a tile.
struct Part {
  int b = 0;
  Interval heads;
  Interval queries;
  Interval keys;
};

// Which gradients a backward task computes, of those that the call has.
struct Gradients {
  bool of_queries = false;  // and of the scale; the part must have every key
  bool of_keys = false;     // and of the values; it must have every query of one key head
  bool of_bias = false;     // added to what is there
};

struct Kernels {
  // The part must have one head, one block of queries and every key.
  void (*forward)(const ForwardCall&, const SegmentIndex&, const Part&, Scratch&);
  void (*backward)(const BackwardCall&, const SegmentIndex&, const Part&, Gradients, Scratch&);
};

namespace portable {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace jaxflash::cpu
