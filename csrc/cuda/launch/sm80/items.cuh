// Launching a portable kernel, with a block for each item.
#pragma once

#include "cuda/kernels/sm80/backward.cuh"
#include "cuda/launch/prepass.h"
#include "cuda/launch/schedule.h"

namespace jaxflash::cuda::sm80 {

inline BackwardParameters parameters_of(const BackwardCall& call, const Prepass& prepass) {
  return {call,
          Scalars::of(call.attention),
          prepass.plan,
          {},
          static_cast<const float*>(prepass.delta)};
}

// With `kLarge`, only for a GPU that has `kLargeBytes`.
template <class Kernel, bool kLarge>
Status launch_items(const typename Kernel::Parameters& parameters, const Queue& queue) {
  static_assert(sizeof(typename Kernel::Shared) <= (kLarge ? kLargeBytes : kSmallBytes));
  const KernelSource source =
      source_of<typename Kernel::Shared, Kernel>(Kernel::kHeader, "sm80::kernel");
  return launch(queue, launchable<kernel<Kernel>>.or_from(source), parameters.schedule.items,
                Kernel::kThreads, sizeof(typename Kernel::Shared), parameters);
}

// One block for each tile of rows of each of `heads`.
template <class Kernel, bool kLarge>
Status launch_kernel(typename Kernel::Parameters parameters, int heads, const Queue& queue) {
  const Attention& attention = parameters.call.attention;
  JAXFLASH_TRY(make_schedule(attention, attention.mask.tokens<Kernel::kSide>().count, Kernel::kRows,
                             heads, queue.device, nullptr, parameters.schedule));
  return launch_items<Kernel, kLarge>(parameters, queue);
}

// For a forward kernel that takes ragged batches too.
template <class Kernel, bool kLarge>
Status launch_cached(typename Kernel::Parameters parameters, const Queue& queue) {
  JAXFLASH_TRY(schedule_queries(parameters.call.attention, parameters.plan, Kernel::kRows, queue,
                                nullptr, parameters.schedule));
  return launch_items<Kernel, kLarge>(parameters, queue);
}

}  // namespace jaxflash::cuda::sm80
