#include "cpu/parallel.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <exception>
#include <memory>
#include <mutex>

#include "core/portable.h"

namespace jaxflash::cpu {
namespace {

// Outlives the call when the pool starts a helper late. That helper finds no index left, and so
// never touches `task`.
struct Job {
  Job(const Task& task, int64_t count) : task(task), count(count) {}

  void work() {
    Scratch scratch;
    int64_t mine = 0;
    std::exception_ptr thrown;
    for (int64_t index; (index = next++) < count; ++mine) {
      if (thrown) continue;
      try {
        scratch.release();
        task(index, scratch);
      } catch (...) {
        thrown = std::current_exception();
      }
    }
    const std::lock_guard lock(mutex);
    if (thrown) failure = thrown;
    ended += mine;
    if (ended == count) all_ended.notify_one();
  }

  void wait() {
    std::unique_lock lock(mutex);
    all_ended.wait(lock, [&] { return ended == count; });
    if (failure) std::rethrow_exception(failure);
  }

  const Task& task;
  const int64_t count;
  std::atomic<int64_t> next = 0;

  std::mutex mutex;  // protects the members below
  std::condition_variable all_ended;
  int64_t ended = 0;
  std::exception_ptr failure;
};

}  // namespace

void* Scratch::take(size_t bytes) {
  if (taken_ == blocks_.size()) blocks_.emplace_back();
  std::vector<Line>& block = blocks_[taken_++];
  const size_t lines = ceil_div(bytes, sizeof(Line));
  if (block.size() < lines) block = std::vector<Line>(lines);
  return block.data();
}

void run_tasks(const Threads& threads, int64_t count, const Task& task) {
  const auto job = std::make_shared<Job>(task, count);
  try {
    for (int64_t helper = 1; helper < std::min<int64_t>(threads.count, count); ++helper) {
      threads.schedule([job] { job->work(); });
    }
  } catch (const std::bad_alloc&) {
    // Helpers that did start are using `task`, so go on with those.
  }
  job->work();
  job->wait();
}

}  // namespace jaxflash::cpu
