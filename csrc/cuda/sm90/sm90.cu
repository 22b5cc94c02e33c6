#include "cuda/sm90/sm90.h"

#include "cuda/sm90/family.h"

namespace jaxflash::cuda::sm90 {
namespace {

// Calls `run(family)` with the narrowest family that fits.
template <size_t kIndex = 0, class Run>
Status with_family(const Attention& attention, Run run) {
  const Shape& shape = attention.shape;
  if constexpr (kIndex == kAllWidths.size()) {
    return unsupported("no Hopper kernel takes head sizes ", shape.head_size, " and ",
                       shape.value_size);
  } else {
    constexpr Widths kWidths = kAllWidths[kIndex];
    if (shape.head_size > kWidths.head || shape.value_size > kWidths.value) {
      return with_family<kIndex + 1>(attention, run);
    }
    if (attention.dtype == DType::kFloat16) {
      return run(Family<__half, kWidths.head, kWidths.value>{});
    }
    return run(Family<__nv_bfloat16, kWidths.head, kWidths.value>{});
  }
}

}  // namespace

Status forward(const ForwardCall& call, const Prepared& prepared, const Queue& queue) {
  return with_family(call.attention,
                     [&](auto family) { return family.forward(call, prepared, queue); });
}

Status backward(const BackwardCall& call, const Prepared& prepared, const Queue& queue) {
  return with_family(call.attention,
                     [&](auto family) { return family.backward(call, prepared, queue); });
}

}  // namespace jaxflash::cuda::sm90
