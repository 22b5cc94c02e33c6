// Hopper's copy engine, for five-dimensional maps of 16-bit elements, and the mbarriers it signals.
#include <cuda.h>

#include "machine.h"

namespace emulator {
namespace {

constexpr int kRank = 5;

struct Map {
  uint64_t address;
  uint64_t extents[kRank];
  uint64_t strides[kRank];
  uint32_t box_width;
  uint32_t box_rows;
};
static_assert(sizeof(Map) <= sizeof(CUtensorMap));

void settle(Barrier& barrier) {
  if (barrier.arrived < barrier.expected || barrier.bytes != 0) return;
  barrier = {barrier.phase + 1, 0, barrier.expected};
}

void use_barrier(const Statement& s, Warp& warp, int lane) {
  const bool initialises = s.has("init");
  const bool has_result = !initialises && s.words[1] != "expect_tx";
  const uint32_t address = warp.address(s.operands[has_result], lane);
  warp.block->memory(address, 8, 8);
  if (initialises) {
    warp.block->barriers[address] = {.expected = warp.get<int>(s.slot(1), lane)};
    return;
  }
  Barrier& barrier = warp.block->barriers.at(address);
  if (s.has("try_wait")) {
    warp.is_waiting |= barrier.phase % 2 == warp.get<int>(s.slot(2), lane);
    warp.slots[s.slot(0)][lane] = true;
    return;
  }
  const size_t last = has_result + 1;
  const int count = s.operands.size() > last ? warp.get<int>(s.slot(last), lane) : 1;
  if (s.has("expect_tx")) barrier.bytes += count;
  if (s.has("arrive")) barrier.arrived += s.has("expect_tx") ? 1 : count;
  require(s.has("arrive") || s.has("expect_tx"), "cannot emulate this use of an mbarrier");
  require(barrier.arrived <= barrier.expected, "too many arrivals");
  settle(barrier);
}

// Loads happen at once, and stores at their wait.
void copy_box(const Statement& s, Warp& warp, int lane) {
  const bool loads = s.has("mbarrier");
  const Operand& source = s.operands[loads];
  const Map map =
      *reinterpret_cast<Map*>(global_memory(warp.address(source, lane), sizeof(Map), false, 8));
  const uint32_t start = warp.address(s.operands[!loads], lane);
  const uint32_t row_bytes = 2 * map.box_width;
  require(start % (8 * row_bytes) == 0, "a box must start on a swizzle period");
  for (uint32_t byte = 0; byte < map.box_rows * row_bytes; byte += 16) {
    const uint32_t within[kRank] = {byte % row_bytes / 2, byte / row_bytes};
    uint64_t address = map.address;
    bool is_inside = true;
    for (int axis = 0; axis < kRank; ++axis) {
      const uint64_t index = int64_t{warp.get<int>(source.slots[1 + axis], lane)} + within[axis];
      is_inside &= index < map.extents[axis];
      address += index * map.strides[axis];
    }
    std::byte* const shared = warp.block->memory(swizzled(start + byte, row_bytes), 16, 16);
    std::byte* const global = is_inside ? global_memory(address, 16, !loads, 16) : nullptr;
    if (loads) global ? std::memcpy(shared, global, 16) : std::memset(shared, 0, 16);
    if (!loads && global) warp.bulk_copies.add([=] { std::memcpy(global, shared, 16); });
  }
  if (!loads) return;
  Barrier& barrier = warp.block->barriers.at(warp.address(s.operands[2], lane));
  barrier.bytes -= map.box_rows * row_bytes;
  settle(barrier);
}

void write_floats(const Statement& s, Warp& warp, int lane) {
  const auto bytes = warp.get<uint32_t>(s.slot(2), lane);
  auto* const to =
      reinterpret_cast<float*>(global_memory(warp.address(s.operands[0], lane), bytes, true, 16));
  auto* const from =
      reinterpret_cast<float*>(warp.block->memory(warp.address(s.operands[1], lane), bytes, 16));
  warp.bulk_copies.add([=, adds = s.has("add")] {
    for (size_t i = 0; i < bytes / sizeof(float); ++i) to[i] = adds ? to[i] + from[i] : from[i];
  });
}

}  // namespace

Action bulk_copy(const Statement& s) {
  if (s.name() != "mbarrier" && !s.has("bulk")) return {};
  if (s.has("prefetch")) return [](Warp&) {};
  if (s.has("commit_group")) return [](Warp& warp) { warp.bulk_copies.commit(); };
  if (s.has("wait_group"))
    return [&s](Warp& warp) { warp.bulk_copies.wait(warp.get<int>(s.slot(0), 0)); };
  const bool writes = s.has("reduce") ? s.has("add") && s.type() == "f32" : s.has("bulk_group");
  const auto run = s.name() == "mbarrier" ? use_barrier
                   : s.has("5d")          ? copy_box
                   : writes               ? write_floats
                                          : nullptr;
  if (!run) return {};
  return [&s, run](Warp& warp) { warp.each([&](int lane) { run(s, warp, lane); }); };
}

}  // namespace emulator

// Accepts what the driver's does, but for layouts that `copy_box` lacks.
CUresult cuTensorMapEncodeTiled(CUtensorMap* result, CUtensorMapDataType type, cuuint32_t rank,
                                void* data, const cuuint64_t* extents, const cuuint64_t* strides,
                                const cuuint32_t* box, const cuuint32_t*, CUtensorMapInterleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion,
                                CUtensorMapFloatOOBfill) {
  using emulator::kRank;
  emulator::Map map{reinterpret_cast<uint64_t>(data), {}, {2}, box[0], box[1]};
  bool is_valid = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 && rank == kRank &&
                  map.address % 16 == 0 && 2 * box[0] == 16u << swizzle && box[1] <= 256;
  for (int axis = 0; is_valid && axis < kRank; ++axis) {
    map.extents[axis] = extents[axis];
    if (axis > 0) map.strides[axis] = strides[axis - 1];
    is_valid = extents[axis] - 1 < uint64_t{1} << 32 && map.strides[axis] < uint64_t{1} << 40 &&
               (axis == 0 || map.strides[axis] % 16 == 0) && (axis < 2 || box[axis] == 1);
  }
  std::memcpy(result, &map, sizeof map);
  return is_valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
