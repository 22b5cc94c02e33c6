// A first kernel, for a batch that is ragged, large, or left to the forward kernels.
#pragma once

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/scan.cuh"
#include "cuda/kernels/decode/units.cuh"

namespace jaxflash::cuda::decode {

struct CountParameters {
  Parameters split;
  Sequences sequences;
};

struct Totals {
  int32_t starts[kScanThreads / kWarpSize];
  int units[kScanThreads / kWarpSize];
};

JAXFLASH_DEVICE void find_starts(const Shape& shape, const Sequences& sequences, Totals& totals) {
  Scan starts(0, [](int32_t a, int32_t b) { return larger(a, b); });
  for (int first = 0; first <= shape.batch; first += kScanThreads) {
    const int b = first + threadIdx.x;
    const int32_t start =
        starts.next(b <= shape.batch ? sequences.given_starts[b] : 0, totals.starts);
    if (b <= shape.batch) sequences.starts[b] = smaller(start, shape.queries);
  }
  __syncthreads();  // Each sequence ends at the next thread's start.
}

JAXFLASH_DEVICE void find_sequence(const Attention& attention, const Sequences& sequences, int b) {
  const Shape& shape = attention.shape;
  if (sequences.key_starts) {
    const int32_t start = sequences.key_starts[b] =
        clamped(sequences.given_key_starts[b], 0, shape.keys);
    sequences.contexts[b] = clamped(sequences.given_contexts[b], 0, shape.keys - start);
  }
  const int32_t context = attention.mask.keys.lengths[b];
  const Sequence sequence =
      sequences.starts
          ? Sequence::ragged(sequences.starts[b], sequences.starts[b + 1], shape.queries, context)
          : Sequence::dense(shape.queries, context);
  sequences.offsets[b] = sequence.offset;
  if (sequences.lengths) sequences.lengths[b] = sequence.queries;
}

static __global__ void __launch_bounds__(kScanThreads)
    count_kernel(const __grid_constant__ CountParameters parameters, const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  const auto& [split, sequences] = parameters;
  const Attention& attention = split.call.attention;
  const Shape& shape = attention.shape;
  Totals& totals = shared_storage<Totals>();
  if (sequences.counter && threadIdx.x == 0) *sequences.counter = 0;
  if (sequences.starts) find_starts(shape, sequences, totals);

  count<kScanThreads / kWarpSize>(split, split.unit_ends, totals.units, [&](int b) {
    if (sequences.offsets) find_sequence(attention, sequences, b);
    return Units::of(split, b);
  });
}

}  // namespace jaxflash::cuda::decode
