// Chooses and launches Hopper's tangent kernel.
#include "cuda/kernels/sm90/tangent.cuh"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"
#include "cuda/launch/tangent.h"

namespace jaxflash::cuda::sm90 {
namespace {

template <class Tile>
Status describe_both(WithTangent<TensorMap>& maps, const WithTangent<TokenArray>& arrays, int batch,
                     const Tokens& tokens) {
  JAXFLASH_TRY(describe<Tile>(maps.primal, arrays.primal, batch, tokens));
  return describe<Tile>(maps.tangent, arrays.tangent, batch, tokens);
}

template <class Element, bool kGeneral, int kWidth>
Status launch_tangent(const TangentCall& call, const Prepass& prepass, const Queue& queue) {
  using Kernel = Tangent<Element, kWidth, kGeneral>;
  using Shared = typename Kernel::Shared;
  const Attention& attention = call.backward.attention;
  const Shape& shape = attention.shape;
  const Mask& mask = attention.mask;
  TangentParameters parameters{
      .call = call, .scalars = Scalars::of(attention), .plan = prepass.plan};
  JAXFLASH_TRY(describe_both<typename Kernel::QueryTile>(
      parameters.queries, {attention.query, call.query_tangent}, shape.batch, mask.queries));
  JAXFLASH_TRY(describe_both<typename Kernel::KeyTile>(
      parameters.keys, {attention.key, call.key_tangent}, shape.batch, mask.keys));
  JAXFLASH_TRY(describe_both<typename Kernel::KeyTile>(
      parameters.values, {attention.value, call.value_tangent}, shape.batch, mask.keys));
  JAXFLASH_TRY(make_schedule(attention, shape.queries, Kernel::kRows, shape.heads, queue.device,
                             prepass.counters, parameters.schedule));
  const KernelSource source =
      source_of<Shared, Kernel>("cuda/kernels/sm90/tangent.cuh", "sm90::tangent_kernel");
  const auto run = [&](const Queue& queue, Launchable<TangentParameters> launchable) {
    return launch(queue, launchable, persistent_blocks(parameters.schedule, queue.device),
                  Kernel::Roles::kThreads, sizeof(Shared), parameters);
  };
  if constexpr (kGeneral) {
    return run(specialized(queue, attention), Launchable<TangentParameters>(source));
  } else {
    return run(queue, launchable<tangent_kernel<Kernel>>.or_from(source));
  }
}

}  // namespace

Status run_tangent(const TangentCall& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.backward.attention;
  const int width = larger(attention.shape.head_size, attention.shape.value_size);
  return with_tangent_kind(attention, [&]<class Element, class General>(Element, General) {
    const auto run = width <= 64 ? launch_tangent<Element, General::value, 64>
                                 : launch_tangent<Element, General::value, kLargestTangentHead>;
    return run(call, prepass, queue);
  });
}

}  // namespace jaxflash::cuda::sm90
