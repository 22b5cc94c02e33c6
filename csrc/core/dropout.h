// Which probabilities dropout keeps: a hash of the head's two seeds and the element's (query, key).
//
// The counter is linear in the query, so a slice of the queries needs only a shifted first seed.
// Keys 8 apart share a counter and all but the hash's last multiplication, since one thread of a
// tensor-core kernel holds both, whichever side its rows are. The Python package computes the same
// bits.
#pragma once

#include "core/portable.h"
#include "core/tensor.h"

namespace jaxflash {

// One head's pattern. `Word` is uint32_t or a vector of them.
struct DropoutPattern {
  static constexpr uint32_t kQueryStep = 0x9E3779B1u;
  static constexpr uint32_t kKeyStep = 0x7FEB352Du;

  uint32_t start;
  uint32_t salt;
  uint32_t threshold;

  JAXFLASH_INLINE static uint32_t offset(int query, int key) {
    return static_cast<uint32_t>(query) * kQueryStep + static_cast<uint32_t>(key & ~8) * kKeyStep;
  }
  JAXFLASH_INLINE uint32_t counter(int query, int key) const { return start + offset(query, key); }

  // Two rounds of xor-shift and multiply, with multipliers from MurmurHash3 and xxHash. Only the
  // high bits decide the comparison, so the usual last shift would be wasted.
  template <class Word>
  JAXFLASH_INLINE auto keeps(Word counter, int key) const {
    const Word bits = (counter ^ (counter >> 16)) * 0x85EBCA6Bu;
    return (bits ^ (bits >> 13) ^ salt) * (key & 8 ? 0x27D4EB2Fu : 0xC2B2AE35u) >= threshold;
  }
};

struct Dropout {
  const uint32_t* seeds = nullptr;  // [B,N,2]; null for no dropout
  uint32_t threshold = 0;           // floor(rate * 2^32)
  double keep_factor = 1;           // 1 / (1 - rate), which scales the kept probabilities

  JAXFLASH_INLINE DropoutPattern pattern(const Shape& shape, int b, int head) const {
    const uint32_t* pair = seeds + 2 * (int64_t{b} * shape.heads + head);
    return {pair[0], pair[1], threshold};
  }
};

}  // namespace jaxflash
