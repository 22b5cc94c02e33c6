// What a whole program's shape lets a GPU's kernels leave out.
#pragma once

#include <vector>

#include "core/program.h"
#include "cuda/kernels/common/shortcuts.h"

namespace jaxflash::cuda {

// The loads and sums whose index depends on both the query and the key.
std::vector<bool> find_by_pair(const Program& program);

// About how many instructions a pair takes, without those that only lead to the indices of `known`
// loads and sums.
int cost_of(const Program& program, const std::vector<bool>& known);

// Numbers the last few loads that depend on no token: see `kMostHeadLoads`.
std::vector<int> find_head_loads(const Program& program);

// `kAny` or `kAddsTerm`.
ScoreUse find_score_use(const Program& program);

// For a simplified program of the second kind: whether it is of `kAddsProduct` too. Its Multiply
// then gets an `AddedProduct`.
bool mark_added_product(std::vector<Instruction>& instructions);

}  // namespace jaxflash::cuda
