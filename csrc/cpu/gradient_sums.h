// The gradients of captured arrays, with the same bits on any number of threads.
//
// Each block of queries sums its own shares, in one order. Those sums then join the call's, in
// fixed point, where order makes no difference.
#pragma once

#include <mutex>
#include <vector>

#include "cpu/parallel.h"
#include "cpu/schedule.h"

namespace jaxflash::cpu {

class GradientSums {
 public:
  struct Share {
    int capture;
    int index;
    double value;
  };

  GradientSums(const Mods& mods, ScalarType real);

  const Mods& mods() const { return mods_; }
  ScalarType real() const { return real_; }
  bool is_wanted() const { return !sums_.empty(); }

  void add(const Share* shares, int count);  // from any thread
  void write() const;

 private:
  // Cuts its addends into digits of 32 bits at fixed places, and adds up each place alone. It keeps
  // the highest three that any addend had, so at least 64 bits of the largest.
  class Sum {
   public:
    void add(double x);
    double value() const;

   private:
    int64_t places_[3] = {};
    int top_ = -64;     // the first place counts multiples of 2^(32 top_)
    float beyond_ = 0;  // the sum of the addends that are not finite
  };

  const Mods& mods_;
  const ScalarType real_;
  std::vector<size_t> starts_;  // of each array's sums
  std::mutex mutex_;            // protects the sums
  std::vector<Sum> sums_;
};

// One block's sums, in a direct-mapped cache for each array.
class BlockSums {
 public:
  // A pair whose cotangent is zero adds nothing, even if its share is NaN.
  struct Tile {
    Rows indices;
    Rows shares;
    const void* cotangents;
    int keys;
    int lanes;
  };

  // With null it does nothing.
  BlockSums(GradientSums* totals, Scratch& scratch);

  void add(int capture, const Tile& tile);
  void finish_block();

 private:
  using Share = GradientSums::Share;
  static constexpr int kLargestCache = 2048;
  static constexpr int kBatch = 256;  // of shares that wait for the lock together

  template <class Real>
  void add_tile(int capture, const Tile& tile);
  void evict(Share& entry);

  GradientSums* totals_;
  int cache_size_ = 1;  // a power of two
  int entries_ = 0;
  int waiting_ = 0;
  Share* evicted_ = nullptr;
  Share* cache_ = nullptr;
  int starts_[Mods::kMaxCaptures];
};

}  // namespace jaxflash::cpu
