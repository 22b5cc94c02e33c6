#include "cuda/launch/fill.h"

#include "cuda/kernels/prepass/fill.cuh"

namespace jaxflash::cuda {

Status fill_with_zeros(const Queue& queue, void* data, size_t bytes) {
  if (!data || bytes == 0 || queue.is_dry) return {};
  if (!queue.dependency.is_needed) {
    return check(cudaMemsetAsync(data, 0, bytes, queue.stream), "clearing a buffer");
  }
  return launch(queue, launchable<fill_kernel>, 4 * queue.device.multiprocessors, kFillThreads, 0,
                Words{static_cast<uint32_t*>(data), bytes / sizeof(uint32_t)});
}

Status clear_tokens(const Attention& attention, const TokenArray& array, const Queue& queue) {
  const int64_t tokens = int64_t{attention.shape.batch} * array.tokens;
  return fill_with_zeros(queue, array.data,
                         tokens * array.token_stride() * size_of(output_type(attention.dtype)));
}

Status run_empty(const ForwardCall& call, const Queue& queue) {
  const Attention& attention = call.attention;
  JAXFLASH_TRY(clear_tokens(attention, call.output, queue));
  const int64_t rows = attention.shape.rows();
  JAXFLASH_TRY(fill_with_zeros(queue, call.output_remainder.data, rows * call.output.width));
  JAXFLASH_TRY(
      fill_with_zeros(queue, call.lse_remainder, rows * size_of(real_type(attention.dtype))));
  return launch(queue,
                attention.dtype == DType::kFloat64 ? launchable<fill_lse<double>>
                                                   : launchable<fill_lse<float>>,
                ceil_div<int64_t>(rows, kFillThreads), kFillThreads, 0, call);
}

Status run_empty(const BackwardCall& call, const Queue& queue) {
  const Attention& attention = call.attention;
  const int real_bytes = size_of(real_type(attention.dtype));
  for (const TokenArray& gradient : {call.query_gradient, call.key_gradient, call.value_gradient}) {
    JAXFLASH_TRY(clear_tokens(attention, gradient, queue));
  }
  JAXFLASH_TRY(
      fill_with_zeros(queue, call.bias_gradient.data, call.bias_gradient.size() * real_bytes));
  return fill_with_zeros(queue, call.scale_gradient, attention.shape.rows() * real_bytes);
}

}  // namespace jaxflash::cuda
