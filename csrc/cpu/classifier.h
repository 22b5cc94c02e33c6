// Classes a block's tiles under a mask function, by interval arithmetic.
#pragma once

#include <vector>

#include "core/bounds.h"
#include "cpu/interpreter.h"

namespace jaxflash::cpu {

enum class TileClass { kEmpty, kFull, kUndecided };

// Bounds the elements in any run of a captured array.
class Summary {
 public:
  // Unless `is_deep`, it reads nothing now, and knows nothing of long runs.
  Summary(const Capture& capture, bool is_deep);

  Bounds of(Range<int32_t> indices) const;

 private:
  static constexpr int kShift = 5;  // a cell of each level covers 2^kShift of the level below
  static constexpr int kLongestScan = 64;

  Bounds scan(size_t level, int first, int last) const;  // The elements are level 0.

  Capture capture_;
  std::vector<std::vector<Bounds>> levels_;
};

class Classifier {
 public:
  // `summaries` has one for each captured array.
  Classifier(const Schedule& schedule, const Summary* summaries, Interpreter& interpreter,
             Scratch& scratch);

  // Once the interpreter has started these strips.
  void start_block(int strips);

  // The first key of the first tile from `first` on that may not be empty, or at least `end`. Long
  // runs of empty tiles cost their logarithm. The interpreter starts that tile.
  int start_tile(int first, int end);

  TileClass of_strip(int s) const;  // with that tile

 private:
  Bounds* known(int s) const { return known_ + size_t{1} * s * schedule_.program.size; }
  TileClass of_keys(Interval keys) const;
  TileClass of_pairs(Bounds* known) const;
  void bound(int index, Bounds* known) const;

  const Schedule& schedule_;
  const Summary* summaries_;
  Interpreter& interpreter_;
  Bounds* known_ = nullptr;  // for each strip and then for the block, of each instruction
  int strips_ = 0;
  TileClass of_block_ = TileClass::kUndecided;
};

}  // namespace jaxflash::cpu
