#include "cuda/launch/sm90/large.h"

#include "cuda/kernels/decode/splitkv_wgmma.cuh"
#include "cuda/kernels/sm90/large/backward.cuh"
#include "cuda/kernels/sm90/large/forward.cuh"
#include "cuda/launch/families.h"
#include "cuda/launch/sm90/backward.cuh"
#include "cuda/launch/sm90/choice.h"
#include "cuda/launch/sm90/forward.cuh"

namespace jaxflash::cuda::sm90 {
namespace {

using large::kTokens;

constexpr std::array<HeadDims, 2> kLargeHeadDims{
    {{kLargestValue, kLargestValue}, {kLargestHead, kLargestValue}}};

template <class Kernel, class Parameters>
Status launch_large(const Queue& queue, Launchable<Parameters> kernel, const char* header,
                    const char* name, int blocks, const Parameters& parameters) {
  using Shared = typename Kernel::Shared;
  return launch(queue, kernel.or_from(source_of<Shared, Kernel>(header, name)), blocks,
                large::Roles::kThreads, sizeof(Shared), parameters);
}

template <class Element, int kHeadSize, int>
struct LargeFamily {
  static Status run(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
    if constexpr (kHeadSize == kLargestValue) {
      if (kernel_options(call.attention) == 0) return launch_forward<false>(call, prepass, queue);
    }
    return launch_forward<true>(call, prepass, queue);
  }

  template <bool kGeneral>
  static Status launch_forward(const ForwardCall& call, const Prepass& prepass,
                               const Queue& queue) {
    using Kernel = large::Forward<Element, kHeadSize, kGeneral>;
    const Attention& attention = call.attention;
    const Plan& plan = prepass.plan;
    ForwardParameters parameters{.call = call, .scalars = Scalars::of(attention), .plan = plan};
    JAXFLASH_TRY(describe_queries<large::Panel>(attention, plan, parameters.query));
    JAXFLASH_TRY(describe_keys<large::Panel>(attention, attention.key, plan, parameters.key));
    JAXFLASH_TRY(describe_keys<large::Panel>(attention, attention.value, plan, parameters.value));
    JAXFLASH_TRY(
        schedule_queries(attention, plan, kTokens, queue, prepass.counters, parameters.schedule));
    return launch_large<Kernel>(queue, launchable<large::forward_kernel<Kernel>>,
                                "cuda/kernels/sm90/large/forward.cuh",
                                "sm90::large::forward_kernel",
                                persistent_blocks(parameters.schedule, queue.device), parameters);
  }

  static Status run(const decode::Parameters& split, const Queue& queue) {
    using Kernel = large::SplitKv<Element, kHeadSize>;
    const Attention& attention = split.call.attention;
    large::SplitKvParameters parameters{.split = split};
    JAXFLASH_TRY(describe_keys<large::Panel>(attention, attention.key, split.plan, parameters.key));
    JAXFLASH_TRY(
        describe_keys<large::Panel>(attention, attention.value, split.plan, parameters.value));
    return launch_large<Kernel>(
        queue, launchable<large::splitkv_kernel<Kernel>>, "cuda/kernels/decode/splitkv_wgmma.cuh",
        "sm90::large::splitkv_kernel", split.workers() / kGroupWarps, parameters);
  }

  static Status run(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
    int* counter = prepass.counters;
    const auto by_keys = [&](const BackwardCall& part, const Queue& queue) -> Status {
      JAXFLASH_TRY(launch_pass<Pass::kValues>(part, prepass, counter++, queue.followed()));
      return launch_pass<Pass::kKeys>(part, prepass, counter++, queue);
    };
    const auto by_queries = [&](const BackwardCall& part, const Queue& queue) {
      return launch_pass<Pass::kQueries>(part, prepass, counter++, queue);
    };
    return run_backward(call, prepass.is_spoiled, queue, by_keys, by_queries);
  }

  template <Pass kPass>
  static Status launch_pass(const BackwardCall& call, const Prepass& prepass, int* counter,
                            const Queue& queue) {
    const auto run = kernel_options(call.attention)
                         ? launch_backward<large::Backward<Element, kPass, true>>
                         : launch_backward<large::Backward<Element, kPass, false>>;
    return run(call, prepass, counter, queue);
  }

  template <class Kernel>
  static Status launch_backward(const BackwardCall& call, const Prepass& prepass, int* counter,
                                const Queue& queue) {
    using large::Panel;
    const Attention& attention = call.attention;
    const Shape& shape = attention.shape;
    BackwardParameters parameters;
    JAXFLASH_TRY((describe_operands<Kernel::kOwnsKeys, Panel, Panel, Panel, Panel>(call, prepass,
                                                                                   parameters)));
    parameters.row_gradient.array = Kernel::kOwnsKeys ? call.key_gradient : call.query_gradient;
    parameters.value_gradient.array = call.value_gradient;
    Schedule& schedule = parameters.schedule;
    JAXFLASH_TRY(make_schedule(attention, attention.mask.tokens<Kernel::kSide>().count, kTokens,
                               Kernel::kOwnsKeys ? call.key_gradient.heads : shape.heads,
                               queue.device, counter, schedule));
    if (Kernel::kOwnsKeys) {  // Blocks must find the queries in L2, which holds few of such heads.
      schedule.section_heads =
          clamped(cached_heads(shape) / schedule.query_heads, 1, schedule.section_heads);
      schedule.descends = true;
    }
    return launch_large<Kernel>(
        queue, launchable<large::backward_kernel<Kernel>>, "cuda/kernels/sm90/large/backward.cuh",
        "sm90::large::backward_kernel", persistent_blocks(schedule, queue.device), parameters);
  }
};

Status run_in_family(const Attention& attention, const auto&... arguments) {
  return with_family<LargeFamily, kLargeHeadDims>(
      attention, [&](auto family) { return family.run(arguments...); });
}

}  // namespace

Status run_large(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  return run_in_family(call.attention, call, prepass, queue);
}

Status run_large(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  return run_in_family(call.attention, call, prepass, queue);
}

decode::SplitKvKernel large_splitkv() {
  const auto start = [](const decode::Parameters& parameters, const Queue& queue) {
    return run_in_family(parameters.call.attention, parameters, queue);
  };
  return {.launch = start,
          .tile_rows = kWarpRows,
          .workers = kGroupWarps,
          .joint_tiles = kGroupWarps,
          .least_unit_shift = kExponent<kTokens>};
}

}  // namespace jaxflash::cuda::sm90
