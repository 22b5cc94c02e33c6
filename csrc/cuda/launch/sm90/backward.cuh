// Launches Hopper's backward kernel.
#pragma once

#include "cuda/kernels/sm90/backward.cuh"
#include "cuda/launch/prepass.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90 {

// `counter` is one of `prepass`'s, which no other launch uses.
template <class Config>
Status launch_backward(const BackwardCall& call, const Prepass& prepass, int* counter,
                       const Queue& queue) {
  using Kernel = Backward<Config>;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  BackwardParameters parameters{.call = call,
                                .scalars = Scalars::of(attention),
                                .plan = prepass.plan,
                                .delta = static_cast<const float*>(prepass.delta),
                                .dq_order = prepass.dq_order};

  struct Arrays {
    const Tokens& tokens;
    const TokenArray& heads;
    const TokenArray& values;
  };
  const Arrays queries{attention.mask.queries, attention.query, call.output_cotangent};
  const Arrays keys{attention.mask.keys, attention.key, attention.value};
  const Arrays& rows = Kernel::kOwnsKeys ? keys : queries;
  const Arrays& columns = Kernel::kOwnsKeys ? queries : keys;
  JAXFLASH_TRY(
      describe<typename Kernel::RowTile>(parameters.rows, rows.heads, shape.batch, rows.tokens));
  JAXFLASH_TRY(describe<typename Kernel::RowValueTile>(parameters.row_values, rows.values,
                                                       shape.batch, rows.tokens));
  JAXFLASH_TRY(describe<typename Kernel::ColumnTile>(parameters.columns, columns.heads, shape.batch,
                                                     columns.tokens));
  JAXFLASH_TRY(describe<typename Kernel::ColumnValueTile>(parameters.column_values, columns.values,
                                                          shape.batch, columns.tokens));
  JAXFLASH_TRY(describe_result<Kernel::kHeadSize>(
      parameters.row_gradient, Kernel::kOwnsKeys ? call.key_gradient : call.query_gradient,
      shape.batch));
  JAXFLASH_TRY(describe_result<Kernel::kValueSize>(parameters.value_gradient, call.value_gradient,
                                                   shape.batch));
  JAXFLASH_TRY(Kernel::kOwnsKeys
                   ? schedule_keys(call, Kernel::kRows, prepass.dq_order, queue.device, counter,
                                   parameters.schedule)
                   : make_schedule(attention, shape.queries, Kernel::kRows, shape.heads,
                                   queue.device, counter, parameters.schedule));
  const KernelSource source = source_of<typename Kernel::Shared, Config>(
      "cuda/kernels/sm90/backward.cuh", "sm90::backward_kernel");
  Launchable<BackwardParameters> kernel(source);
  if constexpr (Config::kOptions != kScoreMod)
    kernel = launchable<backward_kernel<Config>>.or_from(source);
  return launch(queue, kernel, persistent_blocks(parameters.schedule, queue.device),
                WarpRoles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

}  // namespace jaxflash::cuda::sm90
