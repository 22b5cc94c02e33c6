// A checked attention call, as every back end receives it. docs/native-interface.md describes the
// same arrays from Python's side.
//
// A back end writes every element of every result that is not null, for any sizes, zero included.
#pragma once

#include <cstddef>

#include "core/dropout.h"
#include "core/mask.h"
#include "core/pages.h"
#include "core/score.h"
#include "core/tensor.h"

namespace jaxflash {

struct Attention {
  Shape shape;
  DType dtype = DType::kFloat32;      // the query's
  DType key_dtype = DType::kFloat32;  // and the value's: the query's, or FP8 in a paged call
  TokenArray query;
  TokenArray key;
  TokenArray value;
  Mask mask;
  Score score;
  Dropout dropout;
  int architecture = 0;  // on a GPU: 80 or 90 forces those kernels, and 0 takes the best
  // Whether each query's output and lse must depend, bit for bit, only on what it sees, and on
  // where that lies in its own sequence. Never set together with dropout, or an FP8 query.
  bool is_invariant = false;

  // Whether each value is the start of its key, as in a latent cache. `value` then has the key's
  // width, which may exceed `shape.value_size`.
  JAXFLASH_INLINE bool is_latent() const {
    return value.data == key.data && value.width == key.width;
  }
};

// Uninitialised memory that lives as long as the call.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

struct ForwardCall {
  Attention attention;
  TokenArray output;
  void* lse = nullptr;         // real [B,N,T]
  void* max_logits = nullptr;  // real [B,N,T], or null: -inf where nothing is visible
  // What rounding takes from the first two, each only if the backward pass will want it.
  TokenArray output_remainder;    // int8, beside a 16-bit output: see core/remainder.h
  void* lse_remainder = nullptr;  // real [B,N,T]: see `FinishedRow`
  Workspace workspace;
};

// Attention over a paged cache. In `forward.attention`:
//
// - `key` and `value` are the caches, with a page in place of a batch entry.
// - `shape.keys` and `mask.keys.count` are the tokens that a row of the tables can name.
// - `mask.keys.lengths` are the context lengths, and the mask has nothing else but its window.
//   A back end adds each sequence's `Sequence::offset`.
// - There is no bias and no dropout.
//
// With `query_starts`, the query, the output and the lse have one batch entry, of `shape.queries`
// tokens. Those outside every sequence get zeros, and -inf for the other results.
struct PagedCall {
  ForwardCall forward;
  Pages pages;
  const int32_t* query_starts = nullptr;  // [B+1]; see `Sequence::ragged`
  // [B], on a GPU and with `query_starts`, in place of pages. The caches are then one run of
  // `shape.keys` tokens, in which each sequence's start here.
  const int32_t* key_starts = nullptr;
};

// With p the probabilities before dropout and dp their cotangent:
//
//   delta = output . output_cotangent - lse_cotangent        (0 for a padded query)
//   dx = p * (dp - delta)                                    (the bias's gradient)
//   ds = dx * (1 - tanh^2)                                   (dx itself with no softcap)
//   dq = scale * ds k;   dk = scale * ds^T q;   scale_gradient = q . (ds k)
struct BackwardCall {
  Attention attention;
  TokenArray output;
  const void* lse = nullptr;  // real [B,N,T]
  // ForwardCall's. Either may be null, for zeros.
  TokenArray output_remainder;
  const void* lse_remainder = nullptr;
  TokenArray output_cotangent;
  const void* lse_cotangent = nullptr;  // real [B,N,T]; null for zeros

  // Results. Those that nobody asked for are null; the key's and the value's come as a pair.
  TokenArray query_gradient;
  // These two have G heads, where K divides G and G divides N. Head g sums over N / G query heads,
  // and the caller adds up the rest: a G above K buys parallelism when key heads are few.
  TokenArray key_gradient;
  TokenArray value_gradient;
  BiasView bias_gradient;          // real, shaped as the bias
  void* scale_gradient = nullptr;  // real [B,N,T]: each query's share

  bool adds_to_captures = false;  // on a GPU: whether this launch sums their gradients

  // Gradients must repeat bit for bit. Never set together with the gradient of a broadcast bias.
  bool deterministic = false;

  Workspace workspace;
  // Real [B, N, T rounded up to 16, H], or null. It lets a kernel that owns a tile of keys add up
  // the query's gradient as it goes, in a layout of its own.
  void* query_accumulator = nullptr;
};

// Forward mode, on a GPU and in 16 bits. With p the probabilities, and w those after dropout:
//
//   ds = scale * (dq . k + q . dk) * (the logit's slope)
//   lse_tangent = sum(p * ds);   output_tangent = (w * (ds - lse_tangent)) v + w dv
struct TangentCall {
  // The softmax restarts as in that pass. It has the attention, the lse, which must cover just
  // these keys, the lse's remainder and the workspace.
  BackwardCall backward;
  TokenArray query_tangent;
  TokenArray key_tangent;
  TokenArray value_tangent;
  TokenArray output_tangent;
  void* lse_tangent = nullptr;  // real [B,N,T]
};

}  // namespace jaxflash
