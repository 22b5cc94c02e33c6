#include "cuda/launch/isolation.h"

#include "cuda/kernels/postpass/isolation.cuh"
#include "cuda/kernels/tile/dq_accumulator.cuh"

namespace jaxflash::cuda {
namespace {

constexpr int kBlocksPerMultiprocessor = 4;

// A token that is not finite spoils a column in all rows of a tensor core's tile, and those start
// on multiples of this. A hidden pair whose own terms are not finite spoils a whole row.
constexpr int kTokensPerSample = 16;

// The bits of the least size that is not finite.
uint64_t infinity_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat8:
      return 0x7F;
    case DType::kFloat16:
      return 0x7C00;
    case DType::kBFloat16:
      return 0x7F80;
    case DType::kFloat32:
      return 0x7F800000;
    default:
      return 0x7FF0000000000000;
  }
}

class Inspector {
 public:
  Inspector(const Attention& attention, int* is_spoiled)
      : batch_(attention.shape.batch),
        bytes_(size_of(output_type(attention.dtype))),
        packet_(bytes_ == 2 ? 8 : 1),
        inspection_{.infinity = infinity_of(output_type(attention.dtype)),
                    .is_spoiled = is_spoiled} {}

  // The wider types' tiles start anywhere, so all their tokens are read.
  void add_tokens(const TokenArray& array) {
    if (!array.data) return;
    const int step = bytes_ == 2 ? kTokensPerSample : 1;
    const int64_t run = array.token_stride() / packet_;
    const int64_t runs = ceil_div(array.tokens, step);
    inspection_.samples[count_++] = {array.data, batch_ * runs * run, run, step * run,
                                     runs,       array.tokens * run};
  }

  void add_starts_of_rows(const TokenArray& array) {
    if (!array.data || bytes_ != 2) return;
    const int64_t rows = batch_ * array.tokens * array.heads;
    inspection_.samples[count_++] = {array.data, rows, 1, array.width / packet_, rows};
  }

  void add_scale_gradient(const BackwardCall& call) {
    if (!call.scale_gradient || bytes_ != 2) return;
    inspection_.scale_gradient = static_cast<const float*>(call.scale_gradient);
    inspection_.scale_rows = call.attention.shape.rows();
  }

  Status run(const Queue& queue) const {
    const auto kernel = bytes_ == 2   ? launchable<inspect_kernel<uint16_t, 8>>
                        : bytes_ == 4 ? launchable<inspect_kernel<uint32_t, 1>>
                                      : launchable<inspect_kernel<uint64_t, 1>>;
    return launch(queue, kernel, 2 * kBlocksPerMultiprocessor * queue.device.multiprocessors,
                  kIsolationThreads, 0, inspection_);
  }

 private:
  int64_t batch_;
  int bytes_;
  int packet_;
  int count_ = 0;
  Inspection inspection_;
};

Status launch_copies(const Attention& attention, Copies copies, const Queue& queue) {
  copies.batch = attention.shape.batch;
  copies.infinity = infinity_of(attention.dtype);
  const int bytes = size_of(attention.dtype);
  const auto kernel = bytes == 1   ? launchable<copy_kernel<uint8_t>>
                      : bytes == 2 ? launchable<copy_kernel<uint16_t>>
                      : bytes == 4 ? launchable<copy_kernel<uint32_t>>
                                   : launchable<copy_kernel<uint64_t>>;
  return launch(queue, kernel, kBlocksPerMultiprocessor * queue.device.multiprocessors,
                kIsolationThreads, 0, copies);
}

void place_copy(const Attention& attention, TokenArray& array, WorkspaceAllocator& allocator) {
  const int64_t tokens = int64_t{attention.shape.batch} * array.tokens;
  array.data = allocator.take<std::byte>(tokens * array.token_stride() * size_of(attention.dtype));
}

}  // namespace

ForwardCall on_copies(const ForwardCall& call, WorkspaceAllocator& allocator) {
  ForwardCall second = call;
  place_copy(call.attention, second.attention.key, allocator);
  place_copy(call.attention, second.attention.value, allocator);
  return second;
}

BackwardCall on_copies(const BackwardCall& call, WorkspaceAllocator& allocator) {
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  BackwardCall second = call;
  place_copy(attention, second.attention.query, allocator);
  place_copy(attention, second.attention.key, allocator);
  place_copy(attention, second.output_cotangent, allocator);
  second.lse = allocator.take<std::byte>(shape.rows() * size_of(real_type(attention.dtype)));
  // These are no products, and so are right after the first run.
  second.bias_gradient = {};
  second.adds_to_captures = false;
  return second;
}

Status inspect_results(const ForwardCall& call, int* is_spoiled, const Queue& queue) {
  Inspector inspector(call.attention, is_spoiled);
  inspector.add_tokens(call.output);
  return inspector.run(queue);
}

Status inspect_results(const BackwardCall& call, int* is_spoiled, const Queue& queue) {
  Inspector inspector(call.attention, is_spoiled);
  inspector.add_tokens(call.key_gradient);
  // The accumulator's last pass has read every query's gradient. Only a NaN in a query that sees
  // nothing escapes those.
  if (call.query_accumulator) return inspector.run(queue);
  inspector.add_tokens(call.query_gradient);
  inspector.add_tokens(call.value_gradient);
  inspector.add_starts_of_rows(call.query_gradient);
  inspector.add_starts_of_rows(call.key_gradient);
  inspector.add_scale_gradient(call);
  return inspector.run(queue);
}

Status make_copies(const ForwardCall& call, const ForwardCall& second, const Queue& queue) {
  const Attention& attention = call.attention;
  return launch_copies(attention,
                       {.marking = {attention.value, second.attention.value.data},
                        .marked = {attention.key, second.attention.key.data}},
                       queue);
}

Status make_copies(const BackwardCall& call, const BackwardCall& second, const Queue& queue) {
  const Attention& attention = call.attention;
  return launch_copies(attention,
                       {.marking = {call.output_cotangent, second.output_cotangent.data},
                        .lse = call.lse,
                        .lse_copy = const_cast<void*>(second.lse),
                        .others = {{attention.query, second.attention.query.data},
                                   {attention.key, second.attention.key.data}},
                        .accumulator = static_cast<float4*>(call.query_accumulator),
                        .accumulator_fours = accumulator_fours(call)},
                       queue);
}

}  // namespace jaxflash::cuda
