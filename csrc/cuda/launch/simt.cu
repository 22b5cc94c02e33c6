#include "cuda/launch/simt.h"

#include <initializer_list>

#include "cuda/kernels/decode/splitkv_simt.cuh"
#include "cuda/kernels/simt/backward.cuh"
#include "cuda/kernels/simt/forward.cuh"
#include "cuda/launch/fill.h"
#include "cuda/launch/schedule.h"

namespace jaxflash::cuda::simt {
namespace {

template <class Real, int kRun>
struct Layout {};

// Calls `take(layout)` with the type of `arrays` and the run that suits them all: a whole vector,
// or else one feature.
template <class Take>
auto with_layout(DType dtype, std::initializer_list<TokenArray> arrays, Take take) {
  constexpr int kBytes = sizeof(Vector<float>);
  bool is_aligned = true;
  for (const TokenArray& array : arrays) {
    is_aligned &= array.width * size_of(dtype) % kBytes == 0 &&
                  reinterpret_cast<uintptr_t>(array.data) % kBytes == 0;
  }
  if (dtype == DType::kFloat64) {
    return is_aligned ? take(Layout<double, Vector<double>::kSize>{}) : take(Layout<double, 1>{});
  }
  return is_aligned ? take(Layout<float, Vector<float>::kSize>{}) : take(Layout<float, 1>{});
}

// Whatever the mask, a section's heads fill the GPU twice, at two blocks a multiprocessor.
template <class Real, Side kRows>
Status schedule_side(const Attention& attention, int heads, const Device& device,
                     Schedule& schedule) {
  constexpr int kSectionBlocks = 4;  // for each multiprocessor
  JAXFLASH_TRY(make_schedule(attention, attention.mask.tokens<kRows>().count, Tile<Real>::kRows,
                             heads, device, nullptr, schedule));
  schedule.section_heads = larger(1, kSectionBlocks * device.multiprocessors / schedule.tiles);
  return {};
}

// Kernels add to their results, and leave alone the tokens that see nothing.
template <class Real, int kRun>
Status run(Layout<Real, kRun>, const ForwardCall& call, const Prepass& prepass,
           const Queue& queue) {
  const Attention& attention = call.attention;
  ForwardParameters parameters{call, prepass.plan};
  Attention stored = attention;
  if (prepass.plan.query_starts) {
    stored.shape.batch = 1;
    JAXFLASH_TRY(schedule_queries(attention, prepass.plan, Tile<Real>::kRows, queue, nullptr,
                                  parameters.schedule));
  } else {
    JAXFLASH_TRY((schedule_side<Real, Side::kQueries>(attention, attention.shape.heads,
                                                      queue.device, parameters.schedule)));
  }
  JAXFLASH_TRY(clear_tokens(stored, call.output, queue));
  const KernelSource source =
      source_of<ForwardStorage<Real>, Real, std::integral_constant<int, kRun>>(
          "cuda/kernels/simt/forward.cuh", "simt::forward_kernel");
  return launch(queue, launchable<forward_kernel<Real, kRun>>.or_from(source),
                parameters.schedule.items, kThreads, sizeof(ForwardStorage<Real>), parameters);
}

template <class Real, int kRun, Side kRows>
Status run_side(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  const int heads = kRows == Side::kQueries ? call.attention.shape.heads : call.key_gradient.heads;
  BackwardParameters<Real> parameters{call, prepass.plan, static_cast<const Real*>(prepass.delta)};
  JAXFLASH_TRY(
      (schedule_side<Real, kRows>(call.attention, heads, queue.device, parameters.schedule)));
  const KernelSource source =
      source_of<BackwardStorage<Real>, Real, std::integral_constant<int, kRun>,
                std::integral_constant<Side, kRows>>("cuda/kernels/simt/backward.cuh",
                                                     "simt::backward_kernel");
  return launch(queue, launchable<backward_kernel<Real, kRun, kRows>>.or_from(source),
                parameters.schedule.items, kThreads, sizeof(BackwardStorage<Real>), parameters);
}

template <class Real, int kRun>
Status run(Layout<Real, kRun>, const BackwardCall& call, const Prepass& prepass,
           const Queue& queue) {
  for (const TokenArray& result : {call.query_gradient, call.key_gradient, call.value_gradient}) {
    JAXFLASH_TRY(clear_tokens(call.attention, result, queue));
  }
  BackwardCall by_queries = call;
  if (call.key_gradient.data) {
    BackwardCall by_keys = call;
    const bool is_fused = !call.deterministic && !call.scale_gradient;
    (is_fused ? by_queries : by_keys).query_gradient = {};
    by_queries.bias_gradient = {};
    by_queries.adds_to_captures = false;
    JAXFLASH_TRY((run_side<Real, kRun, Side::kKeys>(by_keys, prepass, queue)));
  }
  if (by_queries.query_gradient.data || by_queries.bias_gradient.data || call.scale_gradient ||
      by_queries.adds_to_captures) {
    return run_side<Real, kRun, Side::kQueries>(by_queries, prepass, queue);
  }
  return {};
}

template <class Real, int kWidth>
decode::SplitKvKernel splitkv_in(const Device& device) {
  using Shared = decode::SplitKvStorage<kSplitWarps>;
  const KernelSource source = source_of<Shared, Real, std::integral_constant<int, kWidth>>(
      "cuda/kernels/decode/splitkv_simt.cuh", "simt::splitkv_kernel");
  return decode::splitkv_of(launchable<splitkv_kernel<Real, kWidth>>.or_from(source),
                            split_rows<Real>(kWidth), kSplitWarps, 1, sizeof(Shared), device);
}

}  // namespace

decode::SplitKvKernel splitkv(const Attention& attention, const Device& device) {
  const auto in = [&]<class Real>(Real) {
    return is_large(attention.shape) ? splitkv_in<Real, kLargestHead>(device)
                                     : splitkv_in<Real, kLargestUsualHead>(device);
  };
  return attention.dtype == DType::kFloat64 ? in(double{}) : in(float{});
}

Status forward(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.attention;
  return with_layout(attention.dtype,
                     {attention.query, attention.key, attention.value, call.output},
                     [&](auto layout) { return run(layout, call, prepass, queue); });
}

Status backward(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.attention;
  return with_layout(attention.dtype,
                     {attention.query, attention.key, attention.value, call.output_cotangent,
                      call.query_gradient, call.key_gradient, call.value_gradient},
                     [&](auto layout) { return run(layout, call, prepass, queue); });
}

}  // namespace jaxflash::cuda::simt
