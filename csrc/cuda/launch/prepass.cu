#include "cuda/launch/prepass.h"

#include "cuda/kernels/prepass/deltas.cuh"
#include "cuda/kernels/prepass/masks.cuh"
#include "cuda/kernels/tile/dq_accumulator.cuh"
#include "cuda/launch/fill.h"
#include "cuda/launch/workspace.h"

namespace jaxflash::cuda {
namespace {

Prepass lay_out(const Attention& attention, bool backward, WorkspaceAllocator& allocator) {
  const Shape& shape = attention.shape;
  const int64_t batch = shape.batch;
  Prepass prepass;
  Plan& plan = prepass.plan;
  prepass.counters = allocator.take<int>(kCounters);
  if (attention.mask.queries.segments) {
    plan.query_spans = allocator.take<SegmentSpan>(batch * shape.queries);
    if (backward) plan.key_spans = allocator.take<SegmentSpan>(batch * shape.keys);
    plan.query_ids = allocator.take<IdRange>(batch * ceil_div(shape.queries, kMaskBlock));
    plan.key_ids = allocator.take<IdRange>(batch * ceil_div(shape.keys, kMaskBlock));
  }
  if (attention.mask.array.data) {
    plan.mask_blocks = allocator.take<uint8_t>(mask_block_count(attention.mask.array));
  }
  return prepass;
}

template <class Parameters>
Status launch_warps(const Queue& queue, Launchable<Parameters> kernel, int64_t warps,
                    const Parameters& parameters) {
  return launch(queue.followed(), kernel, ceil_div<int64_t>(warps, kMaskWarps),
                kMaskWarps * kWarpSize, 0, parameters);
}

// Fills whichever of the plan's arrays are not null. With segment ids it also zeroes the counters.
Status run_mask_prepass(const Attention& attention, const Prepass& prepass, const Queue& queue) {
  const Mask& mask = attention.mask;
  const Plan& plan = prepass.plan;
  if (plan.query_spans) {
    const Segments segments{{{mask.queries, plan.query_ids, plan.query_spans},
                             {mask.keys, plan.key_ids, plan.key_spans}},
                            attention.shape.batch,
                            prepass.counters};
    JAXFLASH_TRY(
        launch_warps(queue, launchable<find_id_ranges>, segments.warps(kMaskBlock), segments));
    JAXFLASH_TRY(launch_warps(queue, launchable<find_spans>, segments.warps(kWarpSize), segments));
  }
  if (!plan.mask_blocks) return {};
  const MaskBlocks blocks{mask.array, plan.mask_blocks, mask_block_count(mask.array)};
  const auto kernel = mask.array.keys % 16 == 0 ? launchable<find_coverage<Packet<uint8_t, 16>>>
                                                : launchable<find_coverage<Packet<uint8_t, 1>>>;
  return launch_warps(queue, kernel, blocks.count, blocks);
}

auto delta_kernel(const Attention& attention) {
  switch (attention.dtype) {
    case DType::kBFloat16:
      return launchable<find_deltas<__nv_bfloat16, float, 8>>;
    case DType::kFloat16:
      return launchable<find_deltas<__half, float, 8>>;
    case DType::kFloat32:
      return launchable<find_deltas<float, float, 1>>;
    default:
      return launchable<find_deltas<double, double, 1>>;
  }
}

}  // namespace

Status run_prepasses(const ForwardCall& call, const Queue& queue, Prepass& prepass) {
  WorkspaceAllocator allocator(call.workspace);
  prepass = lay_out(call.attention, false, allocator);
  JAXFLASH_TRY(allocator.check_size());
  prepass.spare = allocator.take_rest();
  if (!prepass.plan.query_spans) {
    JAXFLASH_TRY(launch(queue.followed(), launchable<counters_kernel>, 1, kWarpSize, 0,
                        Counters{prepass.counters}));
  }
  return run_mask_prepass(call.attention, prepass, queue);
}

Status run_prepasses(const BackwardCall& call, bool orders_dq, const Queue& queue,
                     Prepass& prepass) {
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const int real_bytes = size_of(real_type(attention.dtype));
  const int64_t rows = shape.rows();

  WorkspaceAllocator allocator(call.workspace);
  prepass = lay_out(attention, true, allocator);
  void* const delta = allocator.take<std::byte>(rows * real_bytes);
  prepass.delta = delta;
  int64_t progress_count = int64_t{shape.batch} * call.key_gradient.heads * DqOrder::kWriters;
  if (!orders_dq || allocator.room() < progress_count * sizeof(int)) progress_count = 0;
  int* const progress = progress_count ? allocator.take<int>(progress_count) : nullptr;
  prepass.dq_order = {progress};
  JAXFLASH_TRY(allocator.check_size());
  prepass.spare = allocator.take_rest();
  prepass.plan.zeroes_hidden_pairs =
      attention.mask.queries.segments && (call.bias_gradient.data || call.adds_to_captures);

  JAXFLASH_TRY(
      fill_with_zeros(queue, call.bias_gradient.data, call.bias_gradient.size() * real_bytes));
  const int64_t blocks = ceil_div<int64_t>(rows, kBlockTeams * kTeamRows);
  const int64_t fours = progress ? 0 : accumulator_fours(call);
  JAXFLASH_TRY(
      launch(queue.followed(), delta_kernel(attention), blocks, kDeltaThreads, 0,
             DeltaParameters{call, delta, prepass.counters, progress, progress_count, rows, fours,
                             round_up<int64_t>(ceil_div(fours, blocks), kWarpSize)}));
  return run_mask_prepass(attention, prepass, queue);
}

}  // namespace jaxflash::cuda
