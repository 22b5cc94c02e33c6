// The PTX that nvcc left in the build folder.
#pragma once

#include <string>
#include <string_view>

namespace emulator {

// The text that holds a kernel's code for this GPU. Throws if none does.
std::string_view module_of(const std::string& kernel);

// Takes PTX that was compiled at run time, and gives its kernel a name that no other has.
std::string add_module(const std::string& kernel, std::string text);

}  // namespace emulator
