// The kernels that this process has had compiled for users' functions. It needs no CUDA header.
#pragma once

#include "cuda/launch/generated_source.h"
#include "host/status.h"

namespace jaxflash::cuda {

// What the compiler gives, in memory that it keeps for good: an error, or else the other two.
struct Compiled {
  const char* error = nullptr;
  const void* image = nullptr;
  const char* symbol = nullptr;
};

// It lives in jaxflash/_native/compiler.py, and may be called from any thread.
using Compiler = void (*)(const char* source, const char* expression, int architecture,
                          Compiled* result);

void set_compiler(Compiler compiler);

// Gives what to launch on any GPU of this architecture, compiling it the first time.
Status find_compiled(const KernelSource& kernel, const Specialization& specialization,
                     int architecture, const void*& function);

}  // namespace jaxflash::cuda
