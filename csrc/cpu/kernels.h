// What dispatch.cc asks of the kernel, which is compiled once for each instruction set.
#pragma once

#include "core/call.h"
#include "cpu/cut.h"
#include "cpu/functions.h"
#include "cpu/parallel.h"
#include "cpu/segments.h"

namespace jaxflash::cpu {

// A box in [B,N,T,S]. Its queries begin at a block and its keys at a tile.
struct Part {
  static constexpr int32_t kEverySegment = -2;

  int b = 0;
  Interval heads;
  Interval queries;
  Interval keys;
  int32_t segment = kEverySegment;  // or the only one whose queries count, where -1 is padding

  JAXFLASH_INLINE bool has_query(const Mask& mask, int query) const {
    return segment == kEverySegment || segment == larger(mask.queries.segment(b, query), -1);
  }

  // A row is a query of a head. Those of one query are adjacent.
  JAXFLASH_INLINE int head_count() const { return heads.end - heads.begin; }
  JAXFLASH_INLINE int rows() const { return head_count() * (queries.end - queries.begin); }
  JAXFLASH_INLINE int head_of(int row) const { return heads.begin + row % head_count(); }
  JAXFLASH_INLINE int query_of(int row) const { return queries.begin + row / head_count(); }
};

struct ForwardTask {
  // At most `kBlockQueries` rows, all of one key head, and of one head if there is dropout. Its
  // queries count from the sequence's first.
  Part part;
  Sequence sequence;
  int entry;           // the sequence's batch entry in the query, the output and the lse
  const Pages* pages;  // null unless the call is paged
  // Null if the part has every key that its queries see. Otherwise `partial_size` reals for each
  // row, which take the place of the results, and are followed by those of the next piece of keys.
  void* partials = nullptr;
};

JAXFLASH_INLINE int64_t partial_size(const Shape& shape) { return shape.value_size + 2; }

JAXFLASH_INLINE Mask mask_of(Mask mask, Sequence sequence) {
  mask.queries.count = sequence.queries;
  mask.query_offset += sequence.offset;
  return mask;
}

// Which gradients a backward task computes, of those that the call has.
struct Gradients {
  bool of_queries = false;  // and of the scale; the part must have every key
  bool of_keys = false;     // and of the values; it must have every query of one key head
  bool of_bias = false;     // added to what is there
  GradientSums* of_captures = nullptr;  // the part must have every key
};

// What a call prepares for all its tasks.
struct Prepared {
  SegmentIndex segments;
  Functions functions;
};

struct Kernels {
  void (*forward)(const ForwardCall&, const Prepared&, const ForwardTask&, Scratch&);
  // Writes the results of a block whose pieces of keys have all run. The task is the first piece's.
  void (*merge)(const ForwardCall&, const ForwardTask&, int pieces);
  void (*backward)(const BackwardCall&, const Prepared&, const Part&, Gradients, Scratch&);
  Loops loops;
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
