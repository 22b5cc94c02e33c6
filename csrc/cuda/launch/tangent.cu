#include "cuda/launch/tangent.h"

#include "cuda/launch/fill.h"
#include "cuda/launch/isolation.h"

namespace jaxflash::cuda {
namespace {

// The small kernels see the pass as two forward calls: on the tokens, and on their tangents.
ForwardCall on_tokens(const TangentCall& call) {
  return {.attention = call.backward.attention,
          .output = call.output_tangent,
          .workspace = call.backward.workspace};
}

ForwardCall on_tangents(const TangentCall& call) {
  ForwardCall forward = on_tokens(call);
  forward.attention.key = call.key_tangent;
  forward.attention.value = call.value_tangent;
  return forward;
}

}  // namespace

Status run_empty(const TangentCall& call, const Queue& queue) {
  const Attention& attention = call.backward.attention;
  JAXFLASH_TRY(clear_tokens(attention, call.output_tangent, queue));
  return fill_with_zeros(queue, call.lse_tangent, attention.shape.rows() * sizeof(float));
}

Status run_prepasses(const TangentCall& call, const Queue& queue, Prepass& prepass) {
  return run_prepasses(on_tokens(call), queue, prepass);
}

TangentCall on_copies(const TangentCall& call, WorkspaceAllocator& allocator) {
  TangentCall second = call;
  second.backward.attention = on_copies(on_tokens(call), allocator).attention;
  const Attention tangents = on_copies(on_tangents(call), allocator).attention;
  second.key_tangent = tangents.key;
  second.value_tangent = tangents.value;
  return second;
}

Status inspect_results(const TangentCall& call, int* is_spoiled, const Queue& queue) {
  return inspect_results(on_tokens(call), is_spoiled, queue);
}

Status make_copies(const TangentCall& call, const TangentCall& second, const Queue& queue) {
  JAXFLASH_TRY(make_copies(on_tokens(call), on_tokens(second), queue));
  return make_copies(on_tangents(call), on_tangents(second), queue);
}

}  // namespace jaxflash::cuda
