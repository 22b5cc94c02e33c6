// Runs blocks one after another, their warps in turns, and each warp's lanes in step.
#include "machine.h"

#include <algorithm>
#include <mutex>
#include <random>
#include <utility>

#include "modules.h"

namespace emulator {
namespace {

struct Instruction {
  const Statement& statement;
  Action action;  // null for a branch or a return
  bool is_collective;
  bool yields;  // to the other warps
};

Action action_for(const Statement& statement) {
  if (statement.name() == "bra" || statement.name() == "ret") return {};
  if (statement.name() == "nanosleep") return [](Warp&) {};
  for (const auto kind : {bulk_copy, matrix_instruction, collective, memory_access, arithmetic}) {
    if (Action action = kind(statement)) return action;
  }
  throw std::runtime_error("cannot emulate " + statement.text);
}

struct Program {
  Source source;
  std::vector<Instruction> instructions;

  explicit Program(Source parsed) : source(std::move(parsed)) {
    for (const Statement& statement : source.statements) {
      const bool is_collective = statement.has("sync") || statement.name() == "bar";
      instructions.push_back(
          {statement, action_for(statement), is_collective, statement.name() == "nanosleep"});
    }
  }
};

const Program& program_of(const std::string& kernel) {
  static std::mutex mutex;
  static std::map<std::string, Program> programs;
  const std::lock_guard lock(mutex);
  const auto found = programs.find(kernel);
  if (found != programs.end()) return found->second;
  return programs.try_emplace(kernel, parse(module_of(kernel), kernel)).first->second;
}

// The earliest lanes of a warp go first, so that those which have parted meet again.
class Walker {
 public:
  Walker(const Program& program, Warp warp) : program_(&program), warp_(std::move(warp)) {}

  bool has_ended() const { return paths_.empty(); }

  // Returns whether anything happened.
  bool run() {
    for (bool moved = false;; moved = true) {
      if (has_ended()) return moved;
      auto path = std::find_if(paths_.begin(), paths_.end(), [&](const auto& path) {
        return paths_.size() == 1 || !program_->instructions[path.first].is_collective;
      });
      require(path != paths_.end(), "a warp's lanes wait at different instructions");
      auto node = paths_.extract(path);
      const int64_t phase = warp_.awaited_phase;
      const size_t start = node.key();
      const bool waits = !follow(node.key(), node.mapped());
      if (waits) return moved || node.key() != start || phase != warp_.awaited_phase;
    }
  }

 private:
  // Goes on to a branch, or for one instruction if other lanes are elsewhere.
  bool follow(size_t& at, uint32_t lanes) {
    do {
      const auto& [statement, action, is_collective, yields] = program_->instructions[at];
      warp_.active = lanes & guarded(statement.guard);
      if (!action) {
        if (statement.name() == "bra") go(warp_.slots[statement.slot(0)][0], warp_.active);
        go(at + 1, lanes & ~warp_.active);
        return true;
      }
      try {
        require(!is_collective || warp_.active == 0 || warp_.active == kAllLanes,
                "only some lanes take part");
        if (warp_.active) action(warp_);
      } catch (const std::exception& error) {
        throw std::runtime_error(error.what() + (" at " + statement.text));
      }
      if (std::exchange(warp_.is_waiting, false)) return go(at, lanes), false;
      if (yields) return go(at + 1, lanes), false;
      ++at;
    } while (paths_.empty());
    return go(at, lanes), true;
  }

  uint32_t guarded(const Operand& guard) const {
    if (guard.slots.empty()) return kAllLanes;
    uint32_t lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane)
      lanes |= warp_.get<bool>(guard.slots[0], lane) << lane;
    return guard.negated ? ~lanes : lanes;
  }

  void go(size_t to, uint32_t lanes) {
    if (lanes) paths_[to] |= lanes;
  }

  const Program* program_;
  Warp warp_;
  std::map<size_t, uint32_t> paths_{{0, kAllLanes}};  // the lanes at each instruction
};

void run_block(std::vector<Walker>& walkers, std::minstd_rand& random) {
  while (!walkers.empty()) {
    std::shuffle(walkers.begin(), walkers.end(), random);
    bool moved = false;
    for (Walker& walker : walkers) moved |= walker.run();
    require(moved, "every warp waits");
    std::erase_if(walkers, [](const Walker& walker) { return walker.has_ended(); });
  }
}

}  // namespace

void launch(const std::string& kernel, int blocks, int threads, size_t shared_bytes,
            void** arguments) {
  require(threads % kLanes == 0, "cannot emulate part of a warp");
  const Program& program = program_of(kernel);
  const Source& source = program.source;
  std::map<std::string, uint64_t> parameters;  // their addresses
  for (size_t i = 0; i < source.parameter_bytes.size(); ++i) {
    const auto address = reinterpret_cast<uint64_t>(arguments[i]);
    parameters[kernel + "_param_" + std::to_string(i)] = address;
    allocations.push_back({address, source.parameter_bytes[i], false});
  }

  const int warps = threads / kLanes;
  const size_t count = source.slots.size();
  thread_local std::vector<Slot> slots;
  slots.resize(std::max(slots.size(), warps * count));
  const auto define = [&](const std::string& name, auto value_of_thread) {
    const auto found = source.slots.find(name);
    for (int thread = 0; found != source.slots.end() && thread < threads; ++thread) {
      slots[thread / kLanes * count + found->second][thread % kLanes] = value_of_thread(thread);
    }
  };
  for (const auto& [name, slot] : source.slots) {
    if (name.starts_with("_Z")) {
      const uint64_t address = parameters.contains(name) ? parameters.at(name) : kSharedOrigin;
      define(name, [&](int) { return address; });
    } else if (source.constants.contains(slot)) {
      define(name, [value = source.constants.at(slot)](int) { return value; });
    }
  }
  define("%tid.x", [](int thread) { return thread; });
  define("%nctaid.x", [&](int) { return blocks; });

  // Orders differ from launch to launch, as on a GPU, and repeat from run to run.
  thread_local std::minstd_rand random;
  const int first = random() % blocks;
  for (int i = 0; i < blocks; ++i) {
    define("%ctaid.x", [&](int) { return (first + i) % blocks; });
    Block block{.shared = std::vector(shared_bytes, std::byte{kPoison}), .threads = threads};
    std::vector<Walker> walkers;
    for (int warp = 0; warp < warps; ++warp) {
      walkers.emplace_back(program, Warp{&block, warp, &slots[warp * count]});
    }
    run_block(walkers, random);
  }
  allocations.resize(allocations.size() - parameters.size());
}

}  // namespace emulator
