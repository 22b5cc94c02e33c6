// Launches Hopper's forward kernels.
#pragma once

#include <optional>

#include "cuda/kernels/sm90/forward.cuh"
#include "cuda/kernels/sm90/short_forward.cuh"
#include "cuda/launch/prepass.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90 {

inline int entries_of(const Attention& attention, const Plan& plan) {
  return plan.query_starts ? 1 : attention.shape.batch;
}

template <class Tile>
Status describe_queries(const Attention& attention, const Plan& plan, TensorMap& map) {
  return describe<Tile>(map, attention.query, entries_of(attention, plan), attention.mask.queries,
                        query_box_warps(attention.is_invariant) * kWarpRows);
}

// Or values, for a `KeyReader`.
template <class Tile>
Status describe_keys(const Attention& attention, const TokenArray& array, const Plan& plan,
                     TensorMap& map) {
  const Pages& pages = plan.pages;
  return pages.tables
             ? describe<Tile>(map, array, pages.count, attention.mask.keys,
                              page_box_rows(pages, Tile::kHeight))
             : describe<Tile>(map, array, entries_of(attention, plan), attention.mask.keys);
}

// Fills in all but the schedule.
template <class Kernel>
Status describe_call(const ForwardCall& call, const Plan& plan, ForwardParameters& parameters) {
  const Attention& attention = call.attention;
  const Mask& mask = attention.mask;
  parameters = {.call = call,
                .scalars = Scalars::of(attention),
                .polynomial_softcap = PolynomialSoftcap::of(attention.score, attention.dtype),
                .plan = plan};
  JAXFLASH_TRY(describe_queries<typename Kernel::QueryTile>(attention, plan, parameters.query));
  JAXFLASH_TRY(
      describe_keys<typename Kernel::KeyTile>(attention, attention.key, plan, parameters.key));
  JAXFLASH_TRY(describe_keys<typename Kernel::Values::Tile>(attention, attention.value, plan,
                                                            parameters.value));
  return describe_result<Kernel::kValueSize>(parameters.output, call.output,
                                             entries_of(attention, plan),
                                             plan.query_starts ? mask.queries : Tokens{});
}

template <class Config>
Status launch_forward(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  using Kernel = Forward<Config>;
  ForwardParameters parameters;
  JAXFLASH_TRY(describe_call<Kernel>(call, prepass.plan, parameters));
  JAXFLASH_TRY(schedule_queries(call.attention, prepass.plan, Kernel::kRows, queue,
                                prepass.counters, parameters.schedule));
  if constexpr (Config::kStagesBias)
    JAXFLASH_TRY(describe_bias<typename Kernel::Bias>(parameters.bias, call.attention));
  const KernelSource source = source_of<typename Kernel::Shared, Config>(
      "cuda/kernels/sm90/forward.cuh", "sm90::forward_kernel");
  Launchable<ForwardParameters> kernel(source);
  if constexpr (Config::kOptions != kScoreMod && !Config::kInvariant)
    kernel = launchable<forward_kernel<Config>>.or_from(source);
  return launch(queue, kernel, persistent_blocks(parameters.schedule, queue.device),
                WarpRoles<Kernel::kGroups>::kThreads, sizeof(typename Kernel::Shared), parameters);
}

// How to cut a call for the short kernel, if that takes it. It needs enough items to fill the GPU.
inline std::optional<ShortItems> short_items_of(const Attention& attention, const Plan& plan) {
  constexpr int kMostKeys = ShortItems::kMostStages * ShortItems::kStageKeys;
  constexpr int kManyItems = 512;
  constexpr int kItemJobs = 16;
  const Shape& shape = attention.shape;
  const Mask& mask = attention.mask;
  if (plan.pages.tables || plan.query_starts || attention.is_invariant ||
      options_of(attention) & (kDropout | kMaskMod | kScoreMod)) {
    return {};
  }
  const int heads = shape.heads / shape.key_heads;
  const int tiles = ceil_div(shape.queries, kGroupRows);
  const int64_t least_items = int64_t{shape.batch} * shape.key_heads * tiles;
  if (least_items < kManyItems) return {};

  const bool has_window =
      smaller(mask.window_left, mask.window_right) < kOpenWindow || mask.windows;
  const bool is_banded = has_window && !mask.queries.shifts;
  // How many more keys than queries an item may need.
  const int64_t margin =
      is_banded ? mask.window_left + mask.window_right + kWarpRows - 1 : kOpenWindow;
  int64_t most_tiles = clamped<int64_t>(kItemJobs / heads, 1, least_items / kManyItems);
  if (shape.keys > kMostKeys) most_tiles = smaller(most_tiles, (kMostKeys - margin) / kGroupRows);
  if (most_tiles < 1) return {};
  const int rows = kGroupRows * ceil_div(tiles, ceil_div(tiles, static_cast<int>(most_tiles)));
  const int keys = static_cast<int>(smaller<int64_t>(shape.keys, margin + rows));
  return ShortItems{.rows = rows,
                    .runs = ceil_div(shape.queries, rows),
                    .heads = heads,
                    .stages = ceil_div(keys, ShortItems::kStageKeys),
                    .is_banded = is_banded,
                    .has_spans = has_window || mask.queries.lengths || mask.keys.lengths ||
                                 mask.queries.segments};
}

template <class Kernel>
Status launch_short_forward(const ForwardCall& call, const Prepass& prepass, ShortItems items,
                            const Queue& queue) {
  const Shape& shape = call.attention.shape;
  items.groups = smaller(items.rows / kGroupRows * items.heads, Kernel::kMostGroups);
  ShortParameters parameters{.items = items};
  JAXFLASH_TRY(describe_call<Kernel>(call, prepass.plan, parameters.forward));
  const KernelSource source = source_of<typename Kernel::Stage, Kernel>(
      "cuda/kernels/sm90/short_forward.cuh", "sm90::short_forward_kernel");
  return launch(queue, launchable<short_forward_kernel<Kernel>>.or_from(source),
                int64_t{shape.batch} * shape.key_heads * items.runs, items.groups * kGroupThreads,
                Kernel::shared_bytes(items), parameters);
}

}  // namespace jaxflash::cuda::sm90
