// Launches Hopper's backward kernel.
#pragma once

#include "cuda/kernels/sm90/backward.cuh"
#include "cuda/launch/prepass.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90 {

// Fills in all but the results and the schedule.
template <bool kOwnsKeys, class RowTile, class RowValueTile, class ColumnTile,
          class ColumnValueTile>
Status describe_operands(const BackwardCall& call, const Prepass& prepass,
                         BackwardParameters& parameters) {
  const Attention& attention = call.attention;
  const int batch = attention.shape.batch;
  parameters = {.call = call,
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
  const Arrays& rows = kOwnsKeys ? keys : queries;
  const Arrays& columns = kOwnsKeys ? queries : keys;
  JAXFLASH_TRY(describe<RowTile>(parameters.rows, rows.heads, batch, rows.tokens));
  JAXFLASH_TRY(describe<RowValueTile>(parameters.row_values, rows.values, batch, rows.tokens));
  JAXFLASH_TRY(describe<ColumnTile>(parameters.columns, columns.heads, batch, columns.tokens));
  return describe<ColumnValueTile>(parameters.column_values, columns.values, batch, columns.tokens);
}

// `counter` is one of `prepass`'s, which no other launch uses.
template <class Config>
Status launch_backward(const BackwardCall& call, const Prepass& prepass, int* counter,
                       const Queue& queue) {
  using Kernel = Backward<Config>;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  BackwardParameters parameters;
  JAXFLASH_TRY(
      (describe_operands<Kernel::kOwnsKeys, typename Kernel::RowTile, typename Kernel::RowValueTile,
                         typename Kernel::ColumnTile, typename Kernel::ColumnValueTile>(
          call, prepass, parameters)));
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
  if constexpr (Config::kStagesBias)
    JAXFLASH_TRY(describe_bias<typename Kernel::Bias>(parameters.bias, attention));
  const KernelSource source = source_of<typename Kernel::Shared, Config>(
      "cuda/kernels/sm90/backward.cuh", "sm90::backward_kernel");
  Launchable<BackwardParameters> kernel(source);
  if constexpr (Config::kOptions != kScoreMod)
    kernel = launchable<backward_kernel<Config>>.or_from(source);
  return launch(queue, kernel, persistent_blocks(parameters.schedule, queue.device),
                WarpRoles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

}  // namespace jaxflash::cuda::sm90
