// The CUDA back end's entry points. This header needs no CUDA toolkit.
#pragma once

#include "core/call.h"
#include "core/program.h"
#include "host/status.h"

struct CUstream_st;

namespace jaxflash::cuda {

using Stream = CUstream_st*;

// For the current device, before a program's first kernel starts. A kernel that is loaded later
// may wait for the device to be idle, while a collective there waits for this process.
void initialize();

// Loads every kernel that the current device can run, and gives their number.
int load_kernels();

// Where a call goes. A dry one only compiles and loads the kernels for its functions.
struct Target {
  Stream stream = nullptr;
  bool is_dry = false;
};

// Each picks the kernel for the current device and enqueues it, or says why none fits. None
// allocates or synchronises, so each can be captured in a CUDA graph, from any thread.
Status forward(const ForwardCall& call, const Mods& mods, Target target);
Status backward(const BackwardCall& call, const Mods& mods, Target target);
Status paged(const PagedCall& call, const Mods& mods, Target target);
Status tangent(const TangentCall& call, const Mods& mods, Target target);

}  // namespace jaxflash::cuda
