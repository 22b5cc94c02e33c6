#include "cuda/launch/sm90/wide_backward.h"

#include "cuda/kernels/sm90/wide_backward.cuh"
#include "cuda/launch/families.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90 {
namespace {

constexpr std::array<HeadDims, 2> kWideHeadDims{{{192, 192}, {256, 256}}};

template <class Element, int kHeadSize, int>
struct WideFamily {
  static Status run(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
    using Kernel = Wide<Element, kHeadSize>;
    using KeyTile = typename Kernel::KeyTile;
    using QueryTile = typename Kernel::QueryTile;
    const Attention& attention = call.attention;
    const Mask& mask = attention.mask;
    const int batch = attention.shape.batch;
    WideParameters parameters{.call = call,
                              .scalars = Scalars::of(attention),
                              .plan = prepass.plan,
                              .delta = static_cast<const float*>(prepass.delta)};
    JAXFLASH_TRY(describe<KeyTile>(parameters.key, attention.key, batch, mask.keys));
    JAXFLASH_TRY(describe<KeyTile>(parameters.value, attention.value, batch, mask.keys));
    JAXFLASH_TRY(describe<QueryTile>(parameters.query, attention.query, batch, mask.queries));
    JAXFLASH_TRY(
        describe<QueryTile>(parameters.cotangent, call.output_cotangent, batch, mask.queries));
    JAXFLASH_TRY(schedule_keys(call, Kernel::kKeys, {}, queue.device, prepass.counters,
                               parameters.schedule));
    parameters.schedule.descends = true;
    return launch(queue, launchable<wide_backward_kernel<Kernel>>,
                  persistent_blocks(parameters.schedule, queue.device),
                  WarpRoles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared),
                  parameters);
  }
};

}  // namespace

Status run_wide_backward(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  JAXFLASH_TRY((with_family<WideFamily, kWideHeadDims>(
      call.attention, [&](auto family) { return family.run(call, prepass, queue.followed()); })));
  return convert_dq(call, prepass.is_spoiled, queue);
}

}  // namespace jaxflash::cuda::sm90
