// Runs a program for one task, an operation at a time over a strip's pairs with a tile of keys.
#pragma once

#include "core/mask.h"
#include "cpu/gradient_sums.h"
#include "cpu/parallel.h"
#include "cpu/schedule.h"

namespace jaxflash::cpu {

// Values for pairs have a row of `Schedule::lanes` for each key, or with a stride of 0 one for all.
class Interpreter {
 public:
  Interpreter(const Schedule& schedule, Scratch& scratch);

  // Each array has an entry for every lane.
  void start_strip(int s, int b, const int32_t* heads, const int32_t* positions);
  // After the block's strips. What depends on the keys alone is computed when first needed.
  void start_tile(int first_key);

  // The keys lie in the tile. A score function's caller has written `scores()`.
  Rows result(int s, Interval keys);
  // Follows `result`, once the caller has written `cotangents()`. `sums` may be null.
  Rows score_gradient(int s, Interval keys, BlockSums* sums);

  void* scores() const;
  void* cotangents() const;

  // The values of a term of the lanes, and of one of the tile's keys.
  const void* of_lanes(int s, int index) const;
  const void* of_keys(int index);

 private:
  void run(int index, void* results, const Rows* operands, int rows) const;
  void compute_keys();
  void spread_keys();
  Rows run_pairs(const std::vector<int>& stage, int s, Interval keys, BlockSums* sums);

  const Schedule& schedule_;
  std::byte* tile_ = nullptr;
  std::byte* strips_ = nullptr;
  int first_key_ = 0;
  bool has_keys_ = false;
  bool has_spread_ = false;
};

}  // namespace jaxflash::cpu
