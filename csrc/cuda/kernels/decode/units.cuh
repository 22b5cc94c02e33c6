// How much work a sequence is, and which of it falls to a worker.
#pragma once

#include "cuda/kernels/common/scan.cuh"
#include "cuda/kernels/decode/parameters.h"

namespace jaxflash::cuda::decode {

// The position of a sequence's first query.
JAXFLASH_DEVICE int64_t first_position(const Parameters& parameters, int b, int queries) {
  const Mask& mask = parameters.call.attention.mask;
  return parameters.is_paged ? Sequence::dense(queries, mask.keys.lengths[b]).offset
                             : mask.diagonal<Side::kQueries>(b, 0);
}

// An item has a unit for each step of its keys, and some for starting and finishing.
struct Units {
  static constexpr unsigned kOverhead = 3;

  Interval keys;  // that some query sees
  unsigned passes;
  unsigned per_item;

  JAXFLASH_DEVICE static Units of(const Parameters& parameters, int b) {
    const Mask& mask = parameters.call.attention.mask;
    const int queries = parameters.plan.rows_of(mask, b).count;
    if (queries > parameters.plan.split_queries) return {};
    const int64_t first = first_position(parameters, b, queries);
    const int length = mask.queries.length(b);
    const Interval keys{mask.around<Side::kQueries>(b, first).begin,
                        mask.around<Side::kQueries>(b, first + length - 1).end};
    const unsigned rows = queries * parameters.group;
    const Interval seen = length > 0 && !keys.empty() ? keys : Interval{};
    const unsigned per_pass = parameters.tile_rows * parameters.team_tiles;
    // A division here would delay the first load, and decoding seldom needs it.
    const unsigned passes = rows <= per_pass ? rows > 0 : ceil_div(rows, per_pass);
    return {seen, passes, kOverhead + 1 + ((seen.end - seen.begin - 1) >> parameters.unit_shift)};
  }
};

// The whole block writes `unit_ends`. `units_of(b)` gives a sequence's `Units`.
template <int kWarps>
JAXFLASH_DEVICE void count(const Parameters& parameters, int* unit_ends, int* warp_totals,
                           auto units_of) {
  const int batch = parameters.call.attention.shape.batch;
  Scan ends(0, [](int a, int b) { return a + b; });
#pragma unroll 1
  for (int first = 0; first < batch; first += kWarps * kWarpSize) {
    const int b = first + threadIdx.x;
    const Units units = b < batch ? units_of(b) : Units{};
    const int end = ends.template next<kWarps>(units.passes * units.per_item, warp_totals);
    if (b < batch) unit_ends[b] = end;
  }
}

struct alignas(16) Item {
  int b;
  int pass;  // which of the sequence's items
  Interval units;
};

struct Worker {
  int index;
  int team;
  int key_head;
  int tile;

  JAXFLASH_DEVICE Worker(const Parameters& parameters, unsigned index)
      : index(index),
        team(index / parameters.team_size()),
        key_head(index % parameters.team_size() / parameters.team_tiles),
        tile(index % parameters.team_tiles) {}
};

// A team's part of an item.
struct Share {
  Item item;
  Interval keys;
  Interval units;

  JAXFLASH_DEVICE bool is_cut() const { return !units.covers(item.units); }
  JAXFLASH_DEVICE bool is_first() const { return units.begin == item.units.begin; }
};

// How the teams share all units. Where they are a multiple of some sequences of one length, none
// has parts of two.
struct Runs {
  int units;
  int teams;

  JAXFLASH_DEVICE int start_of(int team) const {
    return uint64_t(team) * unsigned(units) / unsigned(teams);
  }
  JAXFLASH_DEVICE int team_of(unsigned unit) const {
    return (uint64_t{unit + 1} * unsigned(teams) - 1) / unsigned(units);
  }
};

// A block's copy of the prefix sums of the sequences' units, in shared memory. The first `kKept`
// sequences' own are not worked out twice.
template <int kWarps, int kKept = 32>
class PrefixSums {
 public:
  // The whole block calls this first.
  JAXFLASH_DEVICE void open(const Parameters& parameters) {
    if (!parameters.unit_ends) {
      count<kWarps>(parameters, unit_ends_, warp_totals_, [&](int b) {
        const Units units = Units::of(parameters, b);
        if (b < kKept) units_[b] = units;
        return units;
      });
    }
    __syncthreads();  // Every sequence's end is there.
  }

  // About one team for each step at most, or for each item if many have no keys.
  JAXFLASH_DEVICE Runs runs_of(const Parameters& parameters) const {
    const int batch = parameters.call.attention.shape.batch;
    const int units = end_of(parameters, batch - 1);
    return {units, clamped(larger<int>(units / (Units::kOverhead + 1),
                                       units - batch * int{Units::kOverhead}),
                           1, parameters.teams)};
  }

  // A whole warp calls this, and its lanes share the divisions.
  JAXFLASH_DEVICE Interval units_of(const Parameters& parameters, int team) const {
    const Runs runs = runs_of(parameters);
    const int start = runs.start_of(smaller(team + lane_index() % 2, runs.teams));
    return {__shfl_sync(kAllLanes, start, 0), __shfl_sync(kAllLanes, start, 1)};
  }

  // From `unit` up to `stop`, or to the end of its item. A whole warp calls this.
  JAXFLASH_DEVICE Share share_from(const Parameters& parameters, unsigned unit,
                                   unsigned stop) const {
    const int b = sequence_of(parameters, unit);
    const unsigned before = end_of(parameters, b - 1);
    const bool is_kept = !parameters.unit_ends && b < kKept;
    const Units units = __builtin_expect(is_kept, true) ? units_[b] : Units::of(parameters, b);
    const unsigned pass = units.passes > 1 ? (unit - before) / units.per_item : 0;
    const unsigned start = before + pass * units.per_item;
    const unsigned end = start + units.per_item;
    // The keys are spread over all units, so that equal runs of those get equal runs of keys.
    const unsigned at = lane_index() % 2 ? smaller(stop, end) : unit;
    const int step = ceil_div<uint64_t>(uint64_t{at - start} * (units.per_item - Units::kOverhead),
                                        units.per_item);
    const int key = units.keys.begin +
                    smaller(step << parameters.unit_shift, units.keys.end - units.keys.begin);
    return {{b, static_cast<int>(pass), {static_cast<int>(start), static_cast<int>(end)}},
            {__shfl_sync(kAllLanes, key, 0), __shfl_sync(kAllLanes, key, 1)},
            {static_cast<int>(unit), static_cast<int>(smaller(stop, end))}};
  }

 private:
  JAXFLASH_DEVICE unsigned end_of(const Parameters& parameters, int b) const {
    return b < 0 ? 0 : parameters.unit_ends ? parameters.unit_ends[b] : unit_ends_[b];
  }
  // The first sequence that ends after `unit`. Each lane probes one.
  JAXFLASH_DEVICE int sequence_of(const Parameters& parameters, unsigned unit) const {
    int low = 0;
    for (int count = parameters.call.attention.shape.batch; count > 1;) {
      const int stride = ceil_div(count, kWarpSize);
      const int probe = (lane_index() + 1) * stride - 1;
      const bool before = probe < count && end_of(parameters, low + probe) <= unit;
      const int passed = __popc(__ballot_sync(kAllLanes, before)) * stride;
      low += passed;
      count = smaller(stride, count - passed);
    }
    return low;
  }

  Units units_[kKept];
  int unit_ends_[kSmallBatch];
  int warp_totals_[kWarps];
};

}  // namespace jaxflash::cuda::decode
