#include "cuda/sm90/sm90.h"

#include "cuda/sm90/family.h"

namespace jaxflash::cuda::sm90 {

Status forward(const ForwardCall& call, const Prepared& prepared, const Queue& queue) {
  return with_family<Family>(call.attention,
                             [&](auto family) { return family.forward(call, prepared, queue); });
}

Status backward(const BackwardCall& call, const Prepared& prepared, const Queue& queue) {
  return with_family<Family>(call.attention,
                             [&](auto family) { return family.backward(call, prepared, queue); });
}

}  // namespace jaxflash::cuda::sm90
