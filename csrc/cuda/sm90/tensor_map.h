// Describing a token array to the tensor memory accelerator (TMA).
#pragma once

#include <cuda.h>

#include "core/mask.h"
#include "core/status.h"

namespace jaxflash::cuda::sm90 {

// Reads boxes of one head's tokens. Whatever lies past the array's width, or past the sequence's
// run-time length, arrives as zeros, so padding never reaches a product.
//
// TMA checks coordinates against fixed extents only. So with lengths the map has the token axis
// twice and starts `count` tokens early: token `t` is asked for as `(t + count - length, length)`,
// which is the same address, and is out of range exactly when `t >= length`.
struct TensorMap {
  CUtensorMap map;  // axes: width, token, head, token again, batch

  Status encode(const TokenArray& array, int batch, const Tokens& tokens, int box_rows,
                int box_width);
};

// The two token coordinates of a sequence's first token.
struct SequenceOrigin {
  int token = 0;
  int token_again = 0;

  JAXFLASH_INLINE static SequenceOrigin of(const Tokens& tokens, int b) {
    if (!tokens.lengths) return {};
    const int length = tokens.length(b);
    return {tokens.count - length, length};
  }
};

}  // namespace jaxflash::cuda::sm90
