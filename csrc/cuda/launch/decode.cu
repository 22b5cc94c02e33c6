#include "cuda/launch/decode.h"

#include "cuda/kernels/decode/combine.cuh"
#include "cuda/kernels/decode/count.cuh"
#include "cuda/kernels/decode/splitkv_mma.cuh"
#include "cuda/kernels/sm80/config.h"
#include "cuda/launch/simt.h"
#include "cuda/launch/sm80/large.h"

namespace jaxflash::cuda::decode {
namespace {

constexpr int kFewQueries = 16;
constexpr int kMostQueries = 128;
constexpr int kManyKeys = 512;
constexpr int kVeryManyKeys = 2048;
constexpr int kMostKeyHeads = 1 << 22;  // A token's bytes are counted in 32 bits.

template <class Stored, int kWidth, int kWarps = 4>
SplitKvKernel largest(const Device& device) {
  using SplitKv = sm80::SplitKv<Stored, kWidth, kWarps>;
  constexpr int kBytes = sizeof(typename SplitKv::Shared);
  if constexpr (kBytes > sm80::kSmallBytes) {
    if (kBytes > device.shared_bytes) return largest<Stored, kWidth, kWarps / 2>(device);
  }
  const KernelSource source = source_of<typename SplitKv::Shared, SplitKv>(
      "cuda/kernels/decode/splitkv_mma.cuh", "sm80::splitkv_kernel");
  SplitKvKernel kernel = splitkv_of(launchable<sm80::splitkv_kernel<SplitKv>>.or_from(source),
                                    kWarpRows, kWarps, 1, kBytes, device);
  kernel.most_splits = smaller(kWarps, kMostSplits);
  kernel.few_keys = 256;
  return kernel;
}

template <class Stored>
SplitKvKernel narrowest(const Shape& shape, const Device& device) {
  const int width = larger(shape.head_size, shape.value_size);
  if (width <= 64) return largest<Stored, 64>(device);
  return width <= 128 ? largest<Stored, 128>(device) : largest<Stored, 256>(device);
}

// Up to `most`. If it leaves few idle, sequences of one length stay whole or are all cut alike, and
// no team has to start twice for a few keys.
int even_teams(int most, int batch) {
  if (most == 0 || batch == 0) return most;
  const int each = ceil_div(batch, most);
  const int even = batch <= most ? most / batch * batch : batch % each == 0 ? batch / each : most;
  return even >= most - most / 16 ? even : most;
}

// A second block on a multiprocessor leaves the combine kernel no room to start early, which costs
// a short call more than it gains. Each of the `workers` has up to so many `keys`.
int warps_for(const SplitKvKernel& kernel, int64_t workers, int keys, const Device& device) {
  const int one_block = device.multiprocessors * kernel.workers;
  const int all = one_block * kernel.blocks;
  return 1.0 * workers * keys <= 1.0 * kernel.few_keys * all ? one_block : all;
}

Status count_units(const Parameters& parameters, const Sequences& sequences, const Queue& queue) {
  return launch(queue.followed(), launchable<count_kernel>, 1, kScanThreads, sizeof(Totals),
                CountParameters{parameters, sequences});
}

Status combine(const Parameters& parameters, const Queue& queue) {
  const bool is_double = parameters.call.attention.dtype == DType::kFloat64;
  const int blocks = larger(ceil_div(2 * parameters.workers() * parameters.splits(), kCombineWarps),
                            queue.device.multiprocessors);
  return launch(queue.with_room(),
                is_double ? launchable<combine_kernel<double>> : launchable<combine_kernel<float>>,
                blocks, kCombineWarps * kWarpSize, sizeof(CombineStorage), parameters);
}

}  // namespace

SplitKvKernel portable_kernel(const Attention& attention, const Device& device) {
  if (!has_whole_pieces(attention)) return simt::splitkv(attention, device);
  if (is_large(attention.shape)) return sm80::large_splitkv(attention, device);
  if (attention.key_dtype == DType::kFloat8) return narrowest<Float8>(attention.shape, device);
  if (attention.key_dtype == DType::kFloat16) return narrowest<__half>(attention.shape, device);
  return narrowest<__nv_bfloat16>(attention.shape, device);
}

// Each tile of 16 rows reads the keys again, in about the time that another kernel's block takes
// for one head's 128 queries. That kernel may leave multiprocessors idle, though.
int most_queries(const Attention& attention, const Device& device) {
  const Shape& shape = attention.shape;
  if (shape.keys < kVeryManyKeys || size_of(attention.dtype) > 2) return kFewQueries;
  const int64_t blocks = larger<int64_t>(int64_t{shape.batch} * shape.heads, 1);
  return clamped<int64_t>(kFewQueries * device.multiprocessors / blocks, kFewQueries, kMostQueries);
}

bool suits(const ForwardCall& call, const Device& device) {
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  // A backward pass must find the same logits, bit for bit, or large ones would give it another
  // softmax. These kernels round alike only one warp's dot products on the tensor cores,
  // times a scale.
  if (call.lse_remainder &&
      (size_of(attention.dtype) != 2 || is_large(shape) ||
       options_of(attention, kScaleOptions | kMaskArray | kMaskMod | kDropout) != 0)) {
    return false;
  }
  return !attention.is_invariant && shape.queries <= most_queries(attention, device) &&
         shape.keys >= kManyKeys && !attention.mask.queries.segments &&
         attention.dtype != DType::kFloat8 &&
         call.workspace.bytes >= 4096 + 32 * static_cast<size_t>(shape.batch);
}

Status run(const SplitKvKernel& kernel, const ForwardCall& call, const Plan& plan,
           const Sequences& sequences, WorkspaceAllocator& allocator, const Queue& queue) {
  const Shape& shape = call.attention.shape;
  const Device& device = queue.device;
  Parameters parameters{call, plan, kernel.tile_rows, sequences.offsets != nullptr};
  parameters.has_options = options_of(call.attention, kScaleOptions | kDropout | kMaskMod) != 0;
  parameters.group = shape.heads / shape.key_heads;
  const int64_t queries = smaller(shape.queries, plan.split_queries);
  const int64_t rows = queries * parameters.group;
  // A ragged batch's teams suit one query, and longer sequences make several items.
  const bool is_even = !plan.query_starts && 0 < queries && queries <= kMostQueries;
  const int64_t tiles = round_up<int64_t>(
      ceil_div<int64_t>(is_even ? rows : parameters.group, kernel.tile_rows), kernel.joint_tiles);
  if (tiles * shape.key_heads > kMaxAxis || shape.key_heads > kMostKeyHeads)
    return unsupported(shape.heads, " heads are too many");
  parameters.team_tiles = static_cast<int>(tiles);
  parameters.partial_rows = static_cast<int>(clamped<int64_t>(rows, 1, kernel.tile_rows));
  // Units grow only where there would be too many for 32 bits.
  const int64_t all_rows =
      int64_t{plan.query_starts ? 1 : shape.batch} * shape.queries * parameters.group;
  const int64_t most_items = shape.batch + all_rows / (tiles * kernel.tile_rows);
  if (rows > kMaxAxis || most_items > kMaxAxis / (Units::kOverhead + 1))
    return unsupported(all_rows, " rows are too many; split the batch");
  // Splits would leave a large batch few teams, and so a long run of short sequences to each.
  const int64_t workers = int64_t{shape.batch} * parameters.team_size();
  while (parameters.splits() < kernel.most_splits &&
         2 * parameters.splits() * workers <= device.multiprocessors * kernel.most_splits) {
    ++parameters.split_shift;
  }
  parameters.unit_shift = kernel.least_unit_shift + parameters.split_shift;
  while (most_items * (Units::kOverhead + 1 + (shape.keys >> parameters.unit_shift)) > kMaxAxis)
    ++parameters.unit_shift;
  const bool is_small = !plan.query_starts && rows > 0 && shape.batch <= kSmallBatch;
  if (!is_small) parameters.unit_ends = allocator.take<int>(shape.batch);
  JAXFLASH_TRY(allocator.check_size());

  const int warps = warps_for(kernel, workers, shape.keys, device);
  const size_t wanted =
      rows ? even_teams(warps / parameters.splits() / parameters.team_size(), shape.batch) : 1;
  const size_t partial_bytes = parameters.slot_size() * size_of(real_type(call.attention.dtype));
  const size_t team_bytes = 2 * partial_bytes * parameters.team_size();
  parameters.teams =
      static_cast<int>(larger<size_t>(smaller(wanted, allocator.room() / team_bytes), 1));
  if (parameters.teams > 1) {
    parameters.partials = allocator.take<std::byte>(2 * parameters.workers() * partial_bytes);
  }

  if (!is_small) JAXFLASH_TRY(count_units(parameters, sequences, queue));
  const bool combines = parameters.teams > 1 || plan.query_starts;
  if (rows > 0) JAXFLASH_TRY(kernel.launch(parameters, queue.followed(combines)));
  return combines ? combine(parameters, queue) : Status{};
}

}  // namespace jaxflash::cuda::decode
