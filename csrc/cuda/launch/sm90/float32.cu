#include "cuda/launch/sm90/float32.h"

#include "cuda/kernels/sm90/float32/backward.cuh"
#include "cuda/kernels/sm90/float32/forward.cuh"
#include "cuda/launch/fill.h"
#include "cuda/launch/schedule.h"
#include "cuda/launch/sm90/tensor_map.h"

namespace jaxflash::cuda::sm90::float32 {
namespace {

constexpr int kNarrowHead = 64;
constexpr int kLargestHead = 128;
constexpr int kHeadMultiple = 4;  // TMA needs heads of whole 16 bytes.
constexpr unsigned kTakenOptions =
    kTracedScale | kExtremeScale | kSoftcap | kBias | kAlibi | kMaskArray | kDropout;

// `counter` is one of `prepass`'s, which no other launch uses.
template <class Pass>
Status launch_pass(const typename Pass::Call& call, const TokenArray (&columns)[kOperands],
                   int heads, const Prepass& prepass, int* counter, const Queue& queue) {
  const Attention& attention = call.attention;
  const Mask& mask = attention.mask;
  Parameters<typename Pass::Call> parameters{.call = call,
                                             .scalars = Scalars::of(attention),
                                             .plan = prepass.plan,
                                             .delta = static_cast<const float*>(prepass.delta)};
  for (int operand = 0; operand < kOperands; ++operand) {
    TokenArray halves = columns[operand];
    halves.width *= 2;
    JAXFLASH_TRY(describe<typename Pass::WholeTile>(parameters.columns[operand], halves,
                                                    attention.shape.batch,
                                                    mask.tokens<opposite(Pass::kSide)>()));
  }
  JAXFLASH_TRY(make_schedule(attention, mask.tokens<Pass::kSide>().count, Pass::kRows, heads,
                             queue.device, counter, parameters.schedule));
  return launch(queue, launchable<pass_kernel<Pass>>,
                persistent_blocks(parameters.schedule, queue.device), Pass::kThreads,
                sizeof(typename Pass::Shared), parameters);
}

bool is_narrow(const Shape& shape) {
  return larger(shape.head_size, shape.value_size) <= kNarrowHead;
}

template <template <int, bool> class Pass>
auto launcher_of(const Attention& attention) {
  const bool is_general = options_of(attention) != 0;
  if (is_narrow(attention.shape)) {
    return is_general ? launch_pass<Pass<kNarrowHead, true>>
                      : launch_pass<Pass<kNarrowHead, false>>;
  }
  return is_general ? launch_pass<Pass<kLargestHead, true>>
                    : launch_pass<Pass<kLargestHead, false>>;
}

template <int kWidth, bool kGeneral>
using BackwardByKeysAlone = BackwardByKeys<kWidth, kGeneral, false>;

// Whether blocks that own keys add up the query's gradient too.
bool can_fuse(const BackwardCall& call) {
  return call.query_gradient.data && call.key_gradient.data && !call.scale_gradient &&
         !call.deterministic && is_narrow(call.attention.shape) && options_of(call.attention) == 0;
}

}  // namespace

bool takes(const Attention& attention) {
  const auto fits = [](int size) { return size <= kLargestHead && size % kHeadMultiple == 0; };
  return attention.dtype == DType::kFloat32 && fits(attention.shape.head_size) &&
         fits(attention.shape.value_size) && options_of(attention, kTakenOptions) == 0 &&
         !attention.is_invariant;
}

Status run(const ForwardCall& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.attention;
  return launcher_of<Forward>(attention)(call, {attention.key, attention.value},
                                         attention.shape.heads, prepass, prepass.counters, queue);
}

Status run(const BackwardCall& call, const Prepass& prepass, const Queue& queue) {
  const Attention& attention = call.attention;
  const bool is_fused = can_fuse(call);
  const bool needs_queries =
      !is_fused && (call.query_gradient.data || call.bias_gradient.data || call.scale_gradient);
  if (is_fused) JAXFLASH_TRY(clear_tokens(attention, call.query_gradient, queue.followed()));
  if (call.key_gradient.data) {
    const auto by_keys = is_fused ? launch_pass<BackwardByKeys<kNarrowHead, false, true>>
                                  : launcher_of<BackwardByKeysAlone>(attention);
    JAXFLASH_TRY(by_keys(call, {attention.query, call.output_cotangent}, call.key_gradient.heads,
                         prepass, prepass.counters, queue.followed(needs_queries)));
  }
  if (!needs_queries) return {};
  return launcher_of<BackwardByQueries>(attention)(call, {attention.key, attention.value},
                                                   attention.shape.heads, prepass,
                                                   prepass.counters + 1, queue);
}

}  // namespace jaxflash::cuda::sm90::float32
