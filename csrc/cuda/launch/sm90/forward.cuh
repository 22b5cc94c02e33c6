// Launches Hopper's forward kernel.
#pragma once

#include "cuda/kernels/sm90/forward.cuh"
#include "cuda/launch/prepass.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90 {

template <class Config>
Status launch_forward(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  using Kernel = Forward<Config>;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const Mask& mask = attention.mask;
  ForwardParameters parameters{
      .call = call,
      .scalars = Scalars::of(attention),
      .polynomial_softcap = PolynomialSoftcap::of(attention.score, attention.dtype),
      .plan = prepass.plan};
  const Plan& plan = prepass.plan;
  const int entries = plan.query_starts ? 1 : shape.batch;
  const int key_entries = plan.pages.tables ? plan.pages.count : entries;
  const int box_rows =
      plan.pages.tables ? page_box_rows(plan.pages, Kernel::kColumns) : Kernel::kColumns;
  JAXFLASH_TRY(describe<typename Kernel::QueryTile>(parameters.query, attention.query, entries,
                                                    mask.queries));
  JAXFLASH_TRY(describe<typename Kernel::KeyTile>(parameters.key, attention.key, key_entries,
                                                  mask.keys, box_rows));
  JAXFLASH_TRY(describe<typename Kernel::Values::Tile>(parameters.value, attention.value,
                                                       key_entries, mask.keys, box_rows));
  JAXFLASH_TRY(describe_result<Kernel::kValueSize>(parameters.output, call.output, entries,
                                                   plan.query_starts ? mask.queries : Tokens{}));
  JAXFLASH_TRY(schedule_queries(attention, plan, Kernel::kRows, queue, prepass.counters,
                                parameters.schedule));
  const KernelSource source = source_of<typename Kernel::Shared, Config>(
      "cuda/kernels/sm90/forward.cuh", "sm90::forward_kernel");
  Launchable<ForwardParameters> kernel(source);
  if constexpr (Config::kOptions != kScoreMod)
    kernel = launchable<forward_kernel<Config>>.or_from(source);
  return launch(queue, kernel, persistent_blocks(parameters.schedule, queue.device),
                WarpRoles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

}  // namespace jaxflash::cuda::sm90
