// Chooses and launches the portable tangent kernel.
#include "cuda/kernels/sm80/tangent.cuh"
#include "cuda/launch/schedule.h"
#include "cuda/launch/tangent.h"

namespace jaxflash::cuda::sm80 {
namespace {

template <class Element, bool kGeneral, int kHeadSize>
Status launch_tangent(const TangentCall& call, const Prepass& prepass, const Queue& queue) {
  static constexpr HeadDims kHeadDims{kHeadSize, smaller(kHeadSize, kLargestTangentValue)};
  using Kernel = Tangent<Config<Element, kHeadDims, kGeneral, tangent_tiling(kHeadDims, kGeneral)>>;
  using Shared = typename Kernel::Shared;
  static_assert(sizeof(Shared) <= kSmallBytes);
  const Attention& attention = call.backward.attention;
  TangentParameters parameters{call, Scalars::of(attention), prepass.plan};
  JAXFLASH_TRY(make_schedule(attention, attention.shape.queries, Kernel::kRows,
                             attention.shape.heads, queue.device, nullptr, parameters.schedule));
  const KernelSource source =
      source_of<Shared, Kernel>("cuda/kernels/sm80/tangent.cuh", "sm80::kernel");
  const auto run = [&](const Queue& queue, Launchable<TangentParameters> launchable) {
    return launch(queue, launchable, parameters.schedule.items, Kernel::kThreads, sizeof(Shared),
                  parameters);
  };
  if constexpr (kGeneral || kHeadSize > 128) {
    return run(specialized(queue, attention), Launchable<TangentParameters>(source));
  } else {
    return run(queue, launchable<kernel<Kernel>>.or_from(source));
  }
}

}  // namespace

Status run_tangent(const TangentCall& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.backward.attention;
  const int width = larger(attention.shape.head_size, attention.shape.value_size);
  return with_tangent_kind(attention, [&]<class Element, class General>(Element, General) {
    const auto run = width <= 64    ? launch_tangent<Element, General::value, 64>
                     : width <= 128 ? launch_tangent<Element, General::value, 128>
                     : width <= 192 ? launch_tangent<Element, General::value, 192>
                                    : launch_tangent<Element, General::value, 256>;
    return run(call, prepass, queue);
  });
}

}  // namespace jaxflash::cuda::sm80
