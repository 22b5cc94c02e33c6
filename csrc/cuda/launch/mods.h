// What a call with functions does before its other kernels.
#pragma once

#include "core/call.h"
#include "core/program.h"
#include "cuda/kernels/common/plan.cuh"
#include "cuda/launch/runtime.h"

namespace jaxflash::cuda {

// How a call's queries are taken, which decides what it needs to know about a mask function.
enum class Strips { kForward, kBackward, kPaged, kRagged };

// Takes room from the start of `workspace`, and has `attention` and `queue` use the functions. It
// needs N above zero.
Status start_mods(const Mods& mods, Strips strips, Attention& attention, Workspace& workspace,
                  Queue& queue, ModBlocks& blocks);

// Has a kernel compiled for the call's options, even if it has no functions.
Queue specialized(Queue queue, const Attention& attention);

// Likewise, if a forward call needs one of cuda/kernels/common/modes.h.
Queue with_modes(Queue queue, const ForwardCall& call);

// Clears the captures' gradients, and says whether there are any.
Status clear_capture_gradients(const Mods& mods, DType real, const Queue& queue, bool& has_any);

// Fills `plan.mod_blocks`, if the call has a mask function. It follows the other prepasses.
Status classify_blocks(const Attention& attention, const Plan& plan, const Queue& queue);

}  // namespace jaxflash::cuda
