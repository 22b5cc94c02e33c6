// The CPU back end's entry points. They take any checked call, and throw only std::bad_alloc.
#pragma once

#include "core/call.h"
#include "core/program.h"
#include "cpu/parallel.h"

namespace jaxflash::cpu {

// Results repeat bit for bit, on any number of threads.
void forward(const ForwardCall& call, const Mods& mods, const Threads& threads);
void paged(const PagedCall& call, const Mods& mods, const Threads& threads);
void backward(const BackwardCall& call, const Mods& mods, const Threads& threads);

}  // namespace jaxflash::cpu
