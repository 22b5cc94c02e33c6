#include "cuda/launch/schedule.h"

#include "cuda/kernels/prepass/ragged_tiles.cuh"

namespace jaxflash::cuda {
namespace {

constexpr int64_t kCachedBytes = 24 << 20;
constexpr int kLeadMultiple = 64;
constexpr int kTailSections = 6;
constexpr int kFewestTilesForTail = 16;  // Otherwise its items would be bound by memory.

bool is_uneven(const Mask& mask) {
  return mask.window_right < kOpenWindow || mask.windows || mask.array.data || mask.mod;
}

// Whether batch entries would each fetch the same bias from memory, unless they ran together.
bool shares_large_bias(const Attention& attention) {
  constexpr int64_t kCachedElements = 1 << 22;
  const BiasView& bias = attention.score.bias;
  return bias.data && bias.batch == 1 && attention.shape.batch > 1 && bias.size() > kCachedElements;
}

// Under a `DqOrder`, the first tile of keys should start a few steps before its head's others. In
// between come the first tiles of a section's other heads.
int heads_for_turns(const Shape& shape, const Schedule& schedule, const Device& device) {
  constexpr int kLeadQueries = 256;
  constexpr int64_t kFewestHeads = 16;
  const int64_t queries = int64_t{shape.queries} * schedule.query_heads;
  const int64_t head_bytes = queries * (6 * shape.head_size + 2 * shape.value_size) +
                             int64_t{shape.keys} * 2 * (shape.head_size + shape.value_size);
  return static_cast<int>(smaller(ceil_div<int64_t>(kLeadQueries * device.multiprocessors, queries),
                                  larger(kCachedBytes * 3 / 4 / head_bytes, kFewestHeads)));
}

Status list_ragged_tiles(const Attention& attention, const Plan& plan, int tile_rows,
                         const Queue& queue) {
  return launch(queue.followed(), launchable<ragged_tiles_kernel>, 1, kScanThreads,
                sizeof(RaggedTotals),
                RaggedParameters{attention.mask, plan, attention.shape.batch, tile_rows});
}

}  // namespace

int cached_heads(const Shape& shape) {
  const int64_t head_bytes =
      int64_t{larger(shape.queries, shape.keys)} * 2 * (shape.head_size + shape.value_size);
  return static_cast<int>(larger<int64_t>(kCachedBytes / head_bytes, 1));
}

Status make_schedule(const Attention& attention, int rows, int tile_rows, int heads,
                     const Device& device, int* counter, Schedule& schedule) {
  const Shape& shape = attention.shape;
  const int tiles = ceil_div(rows, tile_rows);
  const int64_t all_heads = int64_t{shape.batch} * heads;
  if (all_heads > kMaxAxis / tiles) {
    return unsupported(all_heads, " heads of ", tiles, " tiles are too many; split the batch");
  }
  int64_t wanted = is_uneven(attention.mask) ? ceil_div(2 * device.multiprocessors, tiles) : 1;
  if (attention.mask.mod) {  // Its items may jump about, so whole heads must stay in L2.
    wanted = smaller<int64_t>(cached_heads(shape), wanted);
  }
  const int64_t sharing = heads / shape.key_heads;
  const int64_t section_heads = smaller(round_up(wanted, sharing), all_heads);
  schedule = {static_cast<int>(all_heads * tiles), tiles, heads,  shape.heads / heads,
              static_cast<int>(section_heads),     0,     counter};
  if (shares_large_bias(attention)) {
    constexpr int kMostEntries = 8;  // whose tokens stay in L2 together
    schedule.sharing_entries = shape.batch;
    const int entries = ceil_div(shape.batch, ceil_div(shape.batch, kMostEntries));
    schedule.section_heads =
        static_cast<int>(smaller(round_up<int64_t>(wanted, entries), all_heads));
  }
  return {};
}

Status schedule_queries(const Attention& attention, const Plan& plan, int tile_rows,
                        const Queue& queue, int* counter, Schedule& schedule) {
  Attention whole = attention;
  const Shape& shape = attention.shape;
  if (plan.query_starts) whole.shape.batch = 1;
  JAXFLASH_TRY(
      make_schedule(whole, shape.queries, tile_rows, shape.heads, queue.device, counter, schedule));
  if (is_uneven(attention.mask) && schedule.tiles >= kFewestTilesForTail) {
    schedule.tail_heads = static_cast<int>(smaller<int64_t>(
        int64_t{kTailSections} * schedule.section_heads, schedule.items / schedule.tiles));
  }
  if (attention.mask.array.heads == 1 && plan.mod_blocks.heads <= 1) {
    schedule.packed_heads = shape.heads / shape.key_heads;
  }
  if (!plan.query_starts) {
    if (can_lead(tile_rows) && is_uneven(attention.mask) && tile_rows / 2 < shape.queries &&
        shape.queries < kMaxAxis - tile_rows) {
      schedule.lead = schedule.tiles * tile_rows - round_up(shape.queries, kLeadMultiple);
    }
    return {};
  }
  const int64_t items = most_ragged_tiles(shape, plan, tile_rows) * shape.heads;
  if (items > kMaxAxis) return unsupported(items, " tiles are too many; split the batch");
  schedule.items = static_cast<int>(items);
  return list_ragged_tiles(attention, plan, tile_rows, queue);
}

Status schedule_keys(const BackwardCall& call, int tile_rows, const DqOrder& order,
                     const Device& device, int* counter, Schedule& schedule) {
  const Shape& shape = call.attention.shape;
  JAXFLASH_TRY(make_schedule(call.attention, shape.keys, tile_rows, call.key_gradient.heads, device,
                             counter, schedule));
  if (!call.query_accumulator) return {};
  // Its sums double what a head keeps in L2.
  constexpr int kMostHeads = 12;
  const int sharing = schedule.heads / shape.key_heads;
  schedule.section_heads = smaller(schedule.section_heads, round_up(kMostHeads, sharing));
  schedule.descends = order.progress;  // See dq_turns.cuh.
  if (order.progress) {
    const int wanted = round_up(heads_for_turns(shape, schedule, device), sharing);
    schedule.section_heads =
        clamped(wanted, schedule.section_heads, schedule.items / schedule.tiles);
  }
  return {};
}

int64_t most_ragged_tiles(const Shape& shape, const Plan& plan, int tile_rows) {
  return shape.queries / tile_rows + smaller(shape.batch, shape.queries / (plan.split_queries + 1));
}

}  // namespace jaxflash::cuda
