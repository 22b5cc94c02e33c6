// Runs a call's tasks on a thread pool that it shares with the rest of the program.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

namespace jaxflash::cpu {

struct Threads {
  int count = 1;
  std::function<void(std::function<void()>)> schedule;
};

// One thread's working memory. Each task gets the blocks of the one before, uninitialised.
class Scratch {
 public:
  void* take(size_t bytes);
  void release() { taken_ = 0; }

 private:
  struct alignas(64) Line {
    Line() {}  // Leaves the bytes alone.
    std::byte bytes[64];
  };

  std::vector<std::vector<Line>> blocks_;
  size_t taken_ = 0;
};

using Task = std::function<void(int64_t index, Scratch& scratch)>;

// Starts tasks 0 to `count - 1` in order, and returns when all have ended, rethrowing what one of
// them threw. The caller works too, and waits only for tasks that are already running, so a busy
// pool can make it slow but never stuck.
void run_tasks(const Threads& threads, int64_t count, const Task& task);

}  // namespace jaxflash::cpu
