#include "cuda/launch/mods.h"

#include <algorithm>

#include "cuda/kernels/prepass/captures.cuh"
#include "cuda/kernels/prepass/mod_blocks.cuh"
#include "cuda/launch/fill.h"
#include "cuda/launch/workspace.h"

namespace jaxflash::cuda {
namespace {

constexpr int kLeastShift = 6;
constexpr int kBytesPerToken = 16;  // of each head, that the table of blocks may take
constexpr int kWarpsPerMultiprocessor = 128;
constexpr int kMostSharers = 8;

bool reads_head(const Program& program) {
  return std::any_of(program.instructions, program.instructions + program.size,
                     [](const Instruction& x) { return x.opcode == Opcode::kHead; });
}

// Blocks grow where their table would otherwise take more than a share of the tokens' own memory.
Status size_blocks(const Shape& shape, bool is_ragged, ModBlocks& blocks) {
  const int64_t batch = shape.batch;
  const double tokens = (is_ragged ? 1.0 : batch) * shape.queries + 1.0 * batch * shape.keys;
  for (blocks.shift = kLeastShift;; ++blocks.shift) {
    blocks.height = ceil_div(shape.queries, 1 << blocks.shift);
    blocks.width = ceil_div(shape.keys, 1 << blocks.shift);
    const int64_t strips = is_ragged ? blocks.height + batch : blocks.height * batch;
    if (strips > kMaxAxis) return unsupported(strips, " tiles are too many; split the batch");
    blocks.strips = static_cast<int>(strips);
    if (1.0 * strips * blocks.heads * blocks.width <= tokens * shape.heads * kBytesPerToken)
      return {};
  }
}

Positions positions_of(const Mask& mask) {
  const int64_t end = larger<int64_t>(mask.query_offset + mask.queries.count, mask.keys.count);
  if (mask.query_offsets || mask.query_offset < 0 || end > kLargestSmall) return Positions::kAny;
  return mask.query_offset == 0 ? Positions::kUnmoved : Positions::kSmall;
}

}  // namespace

Status start_mods(const Mods& mods, Strips strips, Attention& attention, Workspace& workspace,
                  Queue& queue, ModBlocks& blocks) {
  if (!mods.mask.size && !mods.score.size) return {};
  const Shape& shape = attention.shape;
  WorkspaceAllocator allocator(workspace);
  CapturesParameters parameters{.table = allocator.take<Capture>(Mods::kMaxCaptures)};
  std::copy_n(mods.captures, mods.capture_count, parameters.captures);
  if (mods.score.size) attention.score.mod = parameters.table;
  if (mods.mask.size) {
    attention.mask.mod = parameters.table;
    blocks.heads = reads_head(mods.mask) ? shape.heads : 1;
    JAXFLASH_TRY(size_blocks(shape, strips == Strips::kRagged, blocks));
    const int64_t key_hulls = strips == Strips::kBackward ? int64_t{shape.batch} * blocks.width : 0;
    parameters.hull_count = blocks.strips + key_hulls;
    blocks.query_hulls = parameters.hulls = allocator.take<Hull>(parameters.hull_count);
    if (key_hulls) blocks.key_hulls = blocks.query_hulls + blocks.strips;
    blocks.coverage = allocator.take<uint8_t>(int64_t{blocks.strips} * blocks.heads * blocks.width);
  }
  JAXFLASH_TRY(allocator.check_size());
  workspace = allocator.take_rest();
  const bool is_dense = strips == Strips::kForward || strips == Strips::kBackward;
  queue.specialization = {&mods, is_dense ? positions_of(attention.mask) : Positions::kAny,
                          options_of(attention)};
  // No kernel starts before this one has ended, since their waits may not hold back
  // `read_constant`.
  return launch(queue, launchable<captures_kernel>, 1 + parameters.hull_count / kCapturesThreads,
                kCapturesThreads, 0, parameters);
}

Queue specialized(Queue queue, const Attention& attention) {
  static const Mods kNoFunctions;
  if (!queue.specialization.mods) {
    queue.specialization = {.mods = &kNoFunctions, .options = options_of(attention)};
  }
  return queue;
}

Queue with_modes(Queue queue, const ForwardCall& call) {
  const Attention& attention = call.attention;
  const bool finds_maxima = call.max_logits && size_of(attention.dtype) <= 2;
  if (!attention.is_invariant && !finds_maxima) return queue;
  queue = specialized(queue, attention);
  queue.specialization.is_invariant = attention.is_invariant;
  queue.specialization.finds_maxima = finds_maxima;
  return queue;
}

Status clear_capture_gradients(const Mods& mods, DType real, const Queue& queue, bool& has_any) {
  for (int index = 0; index < mods.capture_count; ++index) {
    const Capture& capture = mods.captures[index];
    has_any |= capture.gradient != nullptr;
    JAXFLASH_TRY(
        fill_with_zeros(queue, capture.gradient, size_t{1} * capture.size * size_of(real)));
  }
  return {};
}

Status classify_blocks(const Attention& attention, const Plan& plan, const Queue& queue) {
  if (!attention.mask.mod) return {};
  const ModBlocks& blocks = plan.mod_blocks;
  const int64_t rows = int64_t{blocks.strips} * blocks.heads;
  const int64_t wanted = kWarpsPerMultiprocessor * queue.device.multiprocessors / rows;
  const int splits =
      static_cast<int>(clamped<int64_t>(wanted, 1, ceil_div(blocks.width, kWarpSize)));
  const int sharers = static_cast<int>(clamped<int64_t>(wanted / splits, 1, kMostSharers));
  Queue for_mask = queue.followed();
  // One kernel then serves both passes, whatever else they have.
  for_mask.specialization = {.mods = queue.specialization.mods, .options = kMaskMod};
  const Launchable<ClassifyParameters> kernel(
      source_of<char, MaskBounds>("cuda/kernels/prepass/mod_blocks.cuh", "classify_kernel"));
  return launch(for_mask, kernel, ceil_div<int64_t>(rows * splits * sharers, kClassifyWarps),
                kClassifyWarps * kWarpSize, 0,
                ClassifyParameters{attention.mask, plan, attention.shape.batch, splits, sharers});
}

}  // namespace jaxflash::cuda
