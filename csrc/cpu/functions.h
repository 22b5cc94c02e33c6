// A call's mask and score functions, prepared once for all its tasks.
#pragma once

#include "core/tensor.h"
#include "cpu/classifier.h"
#include "cpu/gradient_sums.h"
#include "cpu/schedule.h"

namespace jaxflash::cpu {

struct Functions {
  Functions(const Mods& mods, const Shape& shape, DType dtype, const Loops& loops);

  // By whether a task has one head. Their programs are empty where the call has no such function.
  Schedule masks[2];
  Schedule scores[2];
  bool has_mask;
  bool has_score;
  std::vector<Summary> summaries;
  const Summary* first_summary;
};

}  // namespace jaxflash::cpu
