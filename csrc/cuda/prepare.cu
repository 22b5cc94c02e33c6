#include "cuda/prepare.h"

#include "cuda/survey.h"
#include "cuda/tile/warp.cuh"

namespace jaxflash::cuda {
namespace {

// Hands out the workspace piece by piece. docs/native-interface.md bounds the total.
class Carver {
 public:
  explicit Carver(const Workspace& workspace) : workspace_(workspace) {}

  template <class Type>
  Type* take(int64_t count) {
    const size_t start = round_up<size_t>(used_, 128);
    used_ = start + count * sizeof(Type);
    return reinterpret_cast<Type*>(reinterpret_cast<uintptr_t>(workspace_.data) + start);
  }

  Status check_size() const {
    if (used_ <= workspace_.bytes) return {};
    return invalid_argument("the workspace has ", workspace_.bytes, " bytes, but needs ", used_);
  }

 private:
  Workspace workspace_;
  size_t used_ = 0;
};

Prepared lay_out(const Attention& attention, bool backward, Carver& carver) {
  const Shape& shape = attention.shape;
  const int64_t batch = shape.batch;
  Prepared prepared;
  Plan& plan = prepared.plan;
  prepared.counters = carver.take<int>(kCounters);
  if (attention.mask.queries.segments) {
    plan.query_spans = carver.take<SegmentSpan>(batch * shape.queries);
    if (backward) plan.key_spans = carver.take<SegmentSpan>(batch * shape.keys);
    plan.query_ids = carver.take<IdRange>(batch * ceil_div(shape.queries, kMaskGranule));
    plan.key_ids = carver.take<IdRange>(batch * ceil_div(shape.keys, kMaskGranule));
  }
  if (attention.mask.array.data) {
    plan.granules = carver.take<uint8_t>(granule_count(attention.mask.array));
  }
  return prepared;
}

struct DeltaParameters {
  BackwardCall call;
  void* delta;
  int* counters;
  int64_t rows;
};

// A team of 8 lanes reads 4 rows of the output together, and 4 of its lanes then finish one each.
constexpr int kDeltaThreads = 256;
constexpr int kTeamLanes = 8;
constexpr int kTeamRows = 4;
constexpr int kBlockTeams = kDeltaThreads / kTeamLanes;

// Also zeroes the counters, which saves a launch.
template <class Element, class Real, int kPacket>
__global__ void __launch_bounds__(kDeltaThreads)
    find_deltas(const __grid_constant__ DeltaParameters parameters) {
  using Elements = Packet<Element, kPacket>;
  if (blockIdx.x == 0 && threadIdx.x < kCounters) parameters.counters[threadIdx.x] = 0;
  const BackwardCall& call = parameters.call;
  const Shape& shape = call.attention.shape;
  const int member = threadIdx.x % kTeamLanes;
  const int64_t first = int64_t{blockIdx.x} * kBlockTeams * kTeamRows + threadIdx.x / kTeamLanes;
  const int packets = shape.value_size / kPacket;

  Real sums[kTeamRows] = {};
  for (int packet = member; packet < packets; packet += kTeamLanes) {
#pragma unroll
    for (int i = 0; i < kTeamRows; ++i) {
      const int64_t offset =
          smaller(first + i * kBlockTeams, parameters.rows - 1) * packets + packet;
      const Elements output = static_cast<const Elements*>(call.output.data)[offset];
      const Elements cotangent = static_cast<const Elements*>(call.output_cotangent.data)[offset];
#pragma unroll
      for (int j = 0; j < kPacket; ++j) {
        sums[i] += static_cast<Real>(output.elements[j]) * static_cast<Real>(cotangent.elements[j]);
      }
    }
  }
  Real delta = 0;
#pragma unroll
  for (int i = 0; i < kTeamRows; ++i) {
    for (int distance = 1; distance < kTeamLanes; distance *= 2) {
      sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    }
    if (member == i) delta = sums[i];
  }

  const int64_t row = first + member * kBlockTeams;
  if (member >= kTeamRows || row >= parameters.rows) return;
  const int64_t token = row / shape.heads;
  const int b = static_cast<int>(token / shape.queries);
  const int query = static_cast<int>(token - int64_t{b} * shape.queries);
  const int64_t offset = shape.row_offset(b, static_cast<int>(row - token * shape.heads), query);
  if (call.lse_cotangent) delta -= static_cast<const Real*>(call.lse_cotangent)[offset];
  const bool idle = query >= call.attention.mask.queries.length(b) ||
                    static_cast<const Real*>(call.lse)[offset] == -INFINITY;
  static_cast<Real*>(parameters.delta)[offset] = idle ? 0 : delta;
}

auto delta_kernel(const Attention& attention) {
  switch (attention.dtype) {
    case DType::kBFloat16:
      return find_deltas<__nv_bfloat16, float, 8>;
    case DType::kFloat16:
      return find_deltas<__half, float, 8>;
    case DType::kFloat32:
      return find_deltas<float, float, 1>;
    default:
      return find_deltas<double, double, 1>;
  }
}

}  // namespace

Status prepare(const ForwardCall& call, const Queue& queue, Prepared& prepared) {
  Carver carver(call.workspace);
  prepared = lay_out(call.attention, false, carver);
  JAXFLASH_TRY(carver.check_size());
  JAXFLASH_TRY(fill_with_zeros(queue, prepared.counters, kCounters * sizeof(int)));
  return survey(call.attention, prepared.plan, queue);
}

Status prepare(const BackwardCall& call, const Queue& queue, Prepared& prepared) {
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const int real_bytes = size_of(real_type(attention.dtype));
  const int64_t heads = int64_t{shape.batch} * shape.heads;
  const int64_t rows = heads * shape.queries;

  Carver carver(call.workspace);
  prepared = lay_out(attention, true, carver);
  void* const delta = carver.take<std::byte>(rows * real_bytes);
  prepared.delta = delta;
  JAXFLASH_TRY(carver.check_size());

  const int64_t accumulator_rows = heads * round_up(shape.queries, 16);
  JAXFLASH_TRY(fill_with_zeros(queue, call.query_accumulator,
                               accumulator_rows * shape.head_size * real_bytes));
  JAXFLASH_TRY(
      fill_with_zeros(queue, call.bias_gradient.data, call.bias_gradient.size() * real_bytes));
  JAXFLASH_TRY(launch(queue, delta_kernel(attention),
                      ceil_div<int64_t>(rows, kBlockTeams * kTeamRows), kDeltaThreads, 0,
                      DeltaParameters{call, delta, prepared.counters, rows}));
  return survey(attention, prepared.plan, queue);
}

}  // namespace jaxflash::cuda
