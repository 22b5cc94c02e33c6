// A program as a GPU's kernels run it, with what the call's indices allow worked out beforehand.
#pragma once

#include <vector>

#include "core/program.h"
#include "cuda/kernels/common/shortcuts.h"

namespace jaxflash::cuda {

// It has the same results inside the problem. Integers that can have one value alone are constants,
// and selects on those are gone. The immediates of cuda/kernels/common/shortcuts.h are set.
//
// JAX's `//` and `%` come with corrections for signs, which the compiler does not see through.
std::vector<Instruction> simplified(const Program& program, Positions positions);

}  // namespace jaxflash::cuda
