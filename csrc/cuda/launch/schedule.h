// Makes the schedules that kernels follow.
#pragma once

#include "core/call.h"
#include "cuda/kernels/common/dq_order.h"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/launch/runtime.h"

namespace jaxflash::cuda {

// How many heads' tokens of one side stay in L2 together: at least one.
int cached_heads(const Shape& shape);

// For `heads` heads of `rows` rows each.
Status make_schedule(const Attention& attention, int rows, int tile_rows, int heads,
                     const Device& device, int* counter, Schedule& schedule);

// For blocks that own queries. A ragged batch is scheduled as one sequence, with `items` a bound,
// and a prepass fills `plan.ragged_tiles` and `plan.ragged_count`.
Status schedule_queries(const Attention& attention, const Plan& plan, int tile_rows,
                        const Queue& queue, int* counter, Schedule& schedule);

// For Hopper's blocks that own keys.
Status schedule_keys(const BackwardCall& call, int tile_rows, const DqOrder& order,
                     const Device& device, int* counter, Schedule& schedule);

int64_t most_ragged_tiles(const Shape& shape, const Plan& plan, int tile_rows);

inline int persistent_blocks(const Schedule& schedule, const Device& device) {
  return smaller(schedule.items, device.multiprocessors);
}

}  // namespace jaxflash::cuda
