// Describing a token array to the tensor memory accelerator (TMA).
#pragma once

#include "core/mask.h"
#include "core/pages.h"

namespace jaxflash::cuda::sm90 {

// Reads boxes of one head's tokens. Whatever lies past the array's width, or past the sequence's
// run-time length, arrives as zeros, so padding never reaches a product.
//
// TMA checks coordinates against fixed extents only. So with lengths the token axis is `kFar` long,
// and token `t` is asked for as `kFar - length + t`, which is out of range exactly when
// `t >= length`. The last two axes bring the address back: one adds `b * count + length` tokens,
// and the other takes `kFar` away by wrapping around 2^64. Starting the map before the array would
// be simpler, but TMA touches the start whenever it fills in zeros.
struct alignas(128) TensorMap {
  static constexpr int kFar = 1 << 30;

  // A CUtensorMap. Its axes: width, token, head, and those two, or else the batch and a spare.
  uint64_t opaque[16];
};

// The coordinates of a sequence's first token.
struct SequenceOrigin {
  int token = 0;
  int sequence = 0;
  int wrap = 0;

  JAXFLASH_INLINE static SequenceOrigin of(const Tokens& tokens, int b) {
    if (!tokens.lengths) return {0, b, 0};
    return of_run(b * tokens.count, tokens.length(b));
  }

  // Any run of tokens, counted from the array's start, in a map made with lengths.
  JAXFLASH_INLINE static SequenceOrigin of_run(int first, int length) {
    return {TensorMap::kFar - length, first + length, TensorMap::kFar};
  }
};

// The smallest page whose boxes start on a swizzle period.
inline constexpr int kSmallestPage = 8;

// A tile of paged keys arrives in boxes of this many, each from one page.
JAXFLASH_INLINE int page_box_rows(const Pages& pages, int tile_rows) {
  return smaller(pages.size(), tile_rows & -tile_rows);
}

}  // namespace jaxflash::cuda::sm90
