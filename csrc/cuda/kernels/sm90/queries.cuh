// How a forward kernel's queries arrive. Each warpgroup's are replaced as they come free.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"

namespace jaxflash::cuda::sm90 {

// How many warps' queries come in one box. A warp may have a head of its own.
JAXFLASH_INLINE constexpr int query_box_warps(bool is_invariant) {
  return is_invariant ? 1 : kGroupWarps;
}

// Calls `visit(source, first row)` for each box of a group's queries.
template <class Steps, class Parameters>
JAXFLASH_DEVICE void each_query_box(const Parameters& parameters, const Step& item, int group,
                                    auto visit) {
  const Tokens& queries = parameters.call.attention.mask.queries;
  const int32_t* const starts = parameters.plan.query_starts;
  const int b = item.coord.b;
  const SequenceOrigin origin = starts ? SequenceOrigin::of_run(starts[b], queries.length(b))
                                       : SequenceOrigin::of(queries, b);
#pragma unroll 1
  for (int warp = 0; warp < kGroupWarps; warp += query_box_warps(kIsInvariant)) {
    const TileCoord coord = Steps::of_warp(item.coord, group * kGroupWarps + warp, item.heads);
    visit(TileSource{origin, coord.head, coord.row}, warp * kWarpRows);
  }
}

// The queries' buffers come free only just before they are needed again.
template <class Parameters, class Shared>
JAXFLASH_DEVICE void prefetch_queries(const Parameters& parameters, Shared& shared,
                                      const TileCoord& coord) {
#pragma unroll 1
  for (unsigned group = 0; group < std::extent_v<decltype(shared.queries)>; ++group) {
    each_query_box<decltype(shared.steps)>(
        parameters, {coord}, group, [&](const TileSource& source, int) {
          if (elected()) shared.queries[0].prefetch_to_l2(parameters.query, source);
        });
  }
}

// For a block's item number `item`, which begins with `first`.
template <class Steps, class Parameters, class Tile>
JAXFLASH_DEVICE void load_group_queries(const Parameters& parameters, const Step& first, int group,
                                        Tile& tile, Pipeline<1>& pipeline, unsigned item) {
  each_query_box<Steps>(parameters, first, group, [&](const TileSource& source, int row) {
    if (row == 0) pipeline.producer_acquire(item);
    if (elected()) tile.load(parameters.query, source, pipeline.barrier(item), row);
  });
  pipeline.producer_commit(item, sizeof(tile), [](uint64_t*) {});
}

template <class Parameters, class Shared>
JAXFLASH_DEVICE void load_queries(const Parameters& parameters, Shared& shared, const Step& first,
                                  unsigned item) {
#pragma unroll 1
  for (unsigned group = 0; group < std::extent_v<decltype(shared.queries)>; ++group) {
    load_group_queries<decltype(shared.steps)>(parameters, first, group, shared.queries[group],
                                               shared.query_pipelines[group], item);
  }
}

}  // namespace jaxflash::cuda::sm90
