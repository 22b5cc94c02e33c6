// Loads, stores, atomics and `cp.async`. Each access must be aligned, and inside one buffer.
#include "machine.h"

namespace emulator {

std::byte* global_memory(uint64_t address, size_t bytes, bool to_write, size_t alignment) {
  require(address % alignment == 0, "misaligned global address");
  for (const Allocation& found : allocations) {
    if (address < found.begin || address + bytes > found.begin + found.bytes) continue;
    require(found.is_writable || !to_write, "write to an operand");
    return reinterpret_cast<std::byte*>(address);
  }
  throw std::runtime_error("global address outside every buffer");
}

std::byte* Block::memory(uint32_t address, size_t bytes, size_t alignment) {
  require(address % alignment == 0, "misaligned shared address");
  require(address >= kSharedOrigin && address - kSharedOrigin + bytes <= shared.size(),
          "shared address outside the block's");
  return &shared[address - kSharedOrigin];
}

namespace {

// Calls `move(value, memory)` for each element of each lane, with the slot of operand `data`.
template <class T, class Move>
Action transfer(const Statement& s, int data, int address, Move move) {
  return [&slots = s.operands[data].slots, &where = s.operands[address], move,
          is_shared = s.has("shared"), to_write = s.name() != "ld"](Warp& warp) {
    const size_t bytes = slots.size() * sizeof(T);
    warp.each([&](int lane) {
      const uint64_t at = warp.address(where, lane);
      T* const memory = reinterpret_cast<T*>(is_shared ? warp.block->memory(at, bytes, bytes)
                                                       : global_memory(at, bytes, to_write, bytes));
      for (size_t i = 0; i < slots.size(); ++i)
        move(warp, lane, i, warp.slots[slots[i]][lane], memory[i]);
    });
  };
}

template <class T>
Action access(const Statement& s) {
  if (s.name() == "ld") {
    return transfer<T>(s, 0, 1,
                       [](Warp&, int, int, uint64_t& x, T& memory) { x = to_bits(memory); });
  }
  if (s.name() == "st") {
    return transfer<T>(s, 1, 0,
                       [](Warp&, int, int, uint64_t& x, T& memory) { memory = from_bits<T>(x); });
  }
  if (s.name() == "red" && s.has("add")) {
    return transfer<T>(s, 1, 0,
                       [](Warp&, int, int, uint64_t& x, T& memory) { memory += from_bits<T>(x); });
  }
  if (!s.has("add") && !s.has("max")) return {};
  return transfer<T>(
      s, 2, 1, [&s, adds = s.has("add")](Warp& warp, int lane, int i, uint64_t& x, T& memory) {
        const T old = memory;
        memory = adds ? T(old + from_bits<T>(x)) : std::max(old, from_bits<T>(x));
        warp.slots[s.slot(0, i)][lane] = to_bits(old);
      });
}

void start_copy(const Statement& s, Warp& warp, int lane) {
  const auto bytes = warp.get<uint32_t>(s.slot(2), lane);
  const auto read = s.operands.size() > 3 ? warp.get<uint32_t>(s.slot(3), lane) : bytes;
  std::byte* const to = warp.block->memory(warp.address(s.operands[0], lane), bytes, bytes);
  const std::byte* const from =
      read ? global_memory(warp.address(s.operands[1], lane), read, false, bytes) : to;
  std::memset(to, kPoison, bytes);
  warp.copies.add([=] {
    std::memset(to, 0, bytes);
    std::memcpy(to, from, read);
  });
}

}  // namespace

Action memory_access(const Statement& s) {
  if (s.name() == "ld" || s.name() == "st" || s.name() == "atom" || s.name() == "red") {
    return with_type(s.type(), [&]<class T>(T) { return access<T>(s); });
  }
  if (s.name() == "prefetch" || s.name() == "fence" || s.name() == "createpolicy")
    return [](Warp&) {};
  if (s.name() != "cp") return {};
  if (s.has("commit_group")) return [](Warp& warp) { warp.copies.commit(); };
  if (s.has("wait_group"))
    return [&s](Warp& warp) { warp.copies.wait(warp.get<int>(s.slot(0), 0)); };
  if (s.has("wait_all")) return [](Warp& warp) { warp.copies.commit(), warp.copies.wait(0); };
  return [&s](Warp& warp) { warp.each([&](int lane) { start_copy(s, warp, lane); }); };
}

}  // namespace emulator
