// Which compilation of the kernel runs.
#pragma once

#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace jaxflash::cpu {

// Those that this processor can run, the fastest first.
std::vector<std::string_view> instruction_sets();

// The one in use: the fastest, until another is selected.
std::string_view instruction_set();
const Kernels& kernels();

// Changes nothing, and returns false, unless `name` is among `instruction_sets()`.
bool select_instruction_set(std::string_view name);

}  // namespace jaxflash::cpu
