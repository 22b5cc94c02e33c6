// Sizes, element types and views of the arrays that an attention call reads and writes.
#pragma once

#include "core/portable.h"

namespace jaxflash {

enum class DType { kBFloat16, kFloat16, kFloat32, kFloat64, kFloat8 };  // the last is e4m3fn

JAXFLASH_INLINE constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat8) return 1;
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// The "real" type: that of scores, sums and every float operand other than the token arrays.
JAXFLASH_INLINE constexpr DType real_type(DType dtype) {
  return dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
}

JAXFLASH_INLINE constexpr DType output_type(DType query) {
  return query == DType::kFloat8 ? DType::kBFloat16 : query;
}

// No axis is longer, so an index plus a tile or two still fits an int. Offsets are 64-bit.
inline constexpr int kMaxAxis = (1 << 30) - 1;

struct Shape {
  int batch = 0;       // B
  int queries = 0;     // T
  int keys = 0;        // S
  int heads = 0;       // N
  int key_heads = 0;   // K, which divides N
  int head_size = 0;   // H
  int value_size = 0;  // Hv

  JAXFLASH_INLINE int key_head_of(int head) const { return head / (heads / key_heads); }

  JAXFLASH_INLINE int64_t rows() const { return int64_t{batch} * heads * queries; }

  // Where query `query` lies in a [B,N,T] array.
  JAXFLASH_INLINE int64_t row_offset(int b, int head, int query) const {
    return (int64_t{b} * heads + head) * queries + query;
  }
};

// A dense [batch, tokens, heads, width] array: query, key, value, the output or a gradient.
struct TokenArray {
  void* data = nullptr;
  int tokens = 0;
  int heads = 0;
  int width = 0;

  JAXFLASH_INLINE int64_t token_stride() const { return int64_t{heads} * width; }

  JAXFLASH_INLINE int64_t offset(int b, int token, int head) const {
    return ((int64_t{b} * tokens + token) * heads + head) * width;
  }

  template <class Element>
  JAXFLASH_INLINE Element* at(int b, int token, int head) const {
    return static_cast<Element*>(data) + offset(b, token, head);
  }
};

// A dense array that broadcasts to [B,N,T,S]: the bias, or like it its gradient or the mask.
// Each extent is 1 or full, except the batch's. Under vmap B is a product of axes, of which the
// array may have only some: entry `b` reads the array's entry `b / batch_repeat % batch`.
struct BiasView {
  void* data = nullptr;
  int batch = 1;
  int heads = 1;
  int queries = 1;
  int keys = 1;
  int batch_repeat = 1;

  JAXFLASH_INLINE int64_t size() const { return int64_t{batch} * heads * queries * keys; }
  JAXFLASH_INLINE int key_stride() const { return keys > 1 ? 1 : 0; }
  JAXFLASH_INLINE int query_stride() const { return queries > 1 ? keys : 0; }

  // Which [queries, keys] plane serves this batch entry and head.
  JAXFLASH_INLINE int64_t plane_index(int b, int head) const {
    return int64_t{b / batch_repeat % batch} * heads + (heads > 1 ? head : 0);
  }

  template <class Element>
  JAXFLASH_INLINE Element* plane(int b, int head) const {
    return static_cast<Element*>(data) + plane_index(b, head) * queries * keys;
  }
};

}  // namespace jaxflash
