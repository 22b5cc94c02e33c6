// The operands that make logits of dot products. core/score_rule.h says how they do.
#pragma once

#include "core/portable.h"
#include "core/tensor.h"

namespace jaxflash {

struct Capture;

// Factors of the call's real type that broadcast to [B,K].
struct Descales {
  const void* data = nullptr;
  int batch_stride = 0;
  int head_stride = 0;

  template <class Real>
  JAXFLASH_INLINE Real of(int b, int key_head) const {
    const int64_t offset = int64_t{b} * batch_stride + key_head * head_stride;
    return data ? static_cast<const Real*>(data)[offset] : Real{1};
  }
};

// The arrays are optional and, but for the bias, of the call's real type.
struct Score {
  double scale = 1;
  const void* scales = nullptr;  // [B], in place of `scale`
  double softcap = 0;            // 0 for none
  BiasView bias;
  DType bias_dtype = DType::kFloat32;  // the query's dtype, or its real type
  const void* alibi_slopes = nullptr;  // [B,N]
  const void* sinks = nullptr;         // [B,N]
  // For quantised tokens, in the forward pass alone. The first multiplies the scale, and the second
  // the output.
  Descales score_descales;
  Descales value_descales;
  const Capture* mod = nullptr;  // for a score function, as in Mask

  template <class Real>
  JAXFLASH_INLINE Real scale_of(int b) const {
    return scale_of(b, static_cast<Real>(scale));
  }
  // The same, given `scale` as a Real.
  template <class Real>
  JAXFLASH_INLINE Real scale_of(int b, Real constant) const {
    return scales ? static_cast<const Real*>(scales)[b] : constant;
  }
};

// This head's entry of `alibi_slopes` or `sinks`.
template <class Real>
JAXFLASH_INLINE Real per_head(const void* array, const Shape& shape, int b, int head, Real absent) {
  return array ? static_cast<const Real*>(array)[int64_t{b} * shape.heads + head] : absent;
}

}  // namespace jaxflash
