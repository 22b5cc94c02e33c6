// Instructions through which a whole warp's lanes talk, and a block's numbered barriers.
#include <algorithm>

#include "machine.h"

namespace emulator {
namespace {

Action shuffle(const Statement& s) {
  if (!s.has("idx") && !s.has("bfly")) return {};
  return [&s, is_butterfly = s.has("bfly")](Warp& warp) {
    require(warp.get<int>(s.slot(3), 0) == kLanes - 1, "cannot emulate part of a warp");
    warp.set(s.slot(0), [&](int lane) {
      const unsigned other = warp.get<unsigned>(s.slot(2), lane) % kLanes;
      return warp.slots[s.slot(1)][is_butterfly ? lane ^ other : other];
    });
  };
}

Action vote(const Statement& s) {
  return [&s, all = s.has("all"), any = s.has("any")](Warp& warp) {
    uint32_t votes = 0;
    warp.each([&](int lane) {
      votes |= (warp.get<bool>(s.slot(1), lane) != s.operands[1].negated) << lane;
    });
    warp.slots[s.slot(0)].fill(all ? votes == kAllLanes : any ? votes != 0 : votes);
  };
}

template <class Combine>
Action reduce(const Statement& s, Combine combine) {
  return [&s, combine](Warp& warp) {
    int32_t result = warp.get<int32_t>(s.slot(1), 0);
    for (int lane = 1; lane < kLanes; ++lane)
      result = combine(result, warp.get<int32_t>(s.slot(1), lane));
    warp.slots[s.slot(0)].fill(result);
  };
}

Action meet(const Statement& s) {
  return [&s, waits = s.has("sync")](Warp& warp) {
    Barrier& barrier = warp.block->barriers[warp.get<uint32_t>(s.slot(0), 0)];
    if (warp.awaited_phase < 0) {
      const int threads = s.operands.size() > 1 ? warp.get<int>(s.slot(1), 0) : warp.block->threads;
      warp.awaited_phase = barrier.phase;
      if ((barrier.arrived += kLanes) == threads) barrier = {barrier.phase + 1};
    }
    warp.is_waiting = waits && barrier.phase == warp.awaited_phase;
    if (!warp.is_waiting) warp.awaited_phase = -1;
  };
}

}  // namespace

Action collective(const Statement& s) {
  const std::string& name = s.name();
  if (name == "shfl") return shuffle(s);
  if (name == "vote") return vote(s);
  if (name == "setmaxnreg" || (name == "bar" && s.has("warp"))) return [](Warp&) {};
  if (name == "bar" && !s.has("red")) return meet(s);
  if (name == "elect") {
    return [&s](Warp& warp) { warp.set(s.slot(0, 1), [](int lane) { return lane == 0; }); };
  }
  if (name != "redux" || s.type() == "u32") return {};
  if (s.has("add")) return reduce(s, std::plus());
  if (s.has("or")) return reduce(s, std::bit_or());
  if (s.has("min")) return reduce(s, std::ranges::min);
  return s.has("max") ? reduce(s, std::ranges::max) : Action();
}

}  // namespace emulator
