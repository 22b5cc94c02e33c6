#include "cuda/launch/sm80/large.h"

#include "cuda/kernels/decode/splitkv_mma.cuh"
#include "cuda/kernels/sm80/large_backward.cuh"
#include "cuda/kernels/sm80/large_forward.cuh"
#include "cuda/launch/families.h"
#include "cuda/launch/sm80/items.cuh"

namespace jaxflash::cuda::sm80 {
namespace {

template <class Element, bool kLarge, Pass kPass>
using ConfigOf = Config<Element, kLargestDims, true, large_head_tiling(kPass, kLarge)>;

template <class Element, bool kLarge>
Status run(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  return launch_cached<LargeForward<ConfigOf<Element, kLarge, Pass::kForward>>, kLarge>(
      {call, Scalars::of(call.attention), prepass.plan}, queue);
}

template <class Element, bool kLarge>
Status run(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  const auto by_keys = [&](const BackwardCall& part, const Queue& queue) {
    using Kernel = LargeBackward<ConfigOf<Element, kLarge, Pass::kKeys>, Side::kKeys>;
    return launch_kernel<Kernel, kLarge>(parameters_of(part, prepass), part.key_gradient.heads,
                                         queue);
  };
  const auto by_queries = [&](const BackwardCall& part, const Queue& queue) {
    using Kernel = LargeBackward<ConfigOf<Element, kLarge, Pass::kQueries>, Side::kQueries>;
    return launch_kernel<Kernel, kLarge>(parameters_of(part, prepass), part.attention.shape.heads,
                                         queue);
  };
  return run_backward(call, prepass.is_spoiled, queue, by_keys, by_queries);
}

template <class Call>
Status choose_and_run(const Call& call, const Prepass& prepass, const Queue& queue) {
  const auto in = [&]<class Element>(Element) {
    return queue.device.shared_bytes >= kLargeBytes ? run<Element, true>(call, prepass, queue)
                                                    : run<Element, false>(call, prepass, queue);
  };
  return call.attention.dtype == DType::kFloat16 ? in(__half{}) : in(__nv_bfloat16{});
}

template <class Stored, bool kIsLatent>
decode::SplitKvKernel splitkv_in(const Device& device) {
  constexpr int kSharers = 3;
  using Kernel = SplitKv<Stored, kLargestHead / kSharers, kSharers, kSharers, kIsLatent>;
  using Shared = typename Kernel::Shared;
  static_assert(sizeof(Shared) <= kSmallBytes);
  const KernelSource source =
      source_of<Shared, Kernel>("cuda/kernels/decode/splitkv_mma.cuh", "sm80::splitkv_kernel");
  return decode::splitkv_of(launchable<splitkv_kernel<Kernel>>.or_from(source), kWarpRows, 1,
                            kSharers, sizeof(Shared), device);
}

}  // namespace

Status run_large(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  return choose_and_run(call, prepass, queue);
}

Status run_large(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  return choose_and_run(call, prepass, queue);
}

decode::SplitKvKernel large_splitkv(const Attention& attention, const Device& device) {
  const auto in = [&]<class Stored>(Stored) {
    return attention.is_latent() ? splitkv_in<Stored, true>(device)
                                 : splitkv_in<Stored, false>(device);
  };
  if (attention.key_dtype == DType::kFloat8) return in(Float8{});
  return attention.key_dtype == DType::kFloat16 ? in(__half{}) : in(__nv_bfloat16{});
}

}  // namespace jaxflash::cuda::sm80
