// What only a forward kernel that is compiled at run time can do, so that others pay nothing for
// it.
#pragma once

// The generated source defines these.
#ifndef JAXFLASH_CALL_OPTIONS
#define JAXFLASH_IS_INVARIANT 0
#define JAXFLASH_FINDS_MAXIMA 0
#endif

namespace jaxflash::cuda {

// For `Attention::is_invariant`. A query's tiles of keys then lie end to end from the first key of
// its own segment, and come in that order. A tile that hides them all changes nothing.
inline constexpr bool kIsInvariant = JAXFLASH_IS_INVARIANT;

// For `ForwardCall::max_logits`, in kernels whose softmax has no running maximum.
inline constexpr bool kFindsMaxima = JAXFLASH_FINDS_MAXIMA;

}  // namespace jaxflash::cuda
