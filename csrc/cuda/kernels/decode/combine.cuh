// The last kernel. Each worker that had a part of a cut item combines as large a part of its
// results.
//
// It finds its parts while the kernel before is still running. That kernel has written nothing that
// this takes, and lets it start only once all earlier ones have ended.
#pragma once

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/decode/tile.cuh"
#include "cuda/kernels/tile/remainders.cuh"

namespace jaxflash::cuda::decode {

inline constexpr int kCombineWarps = 4;
inline constexpr int kBatch = 5;  // of parts, whose loads overlap
inline constexpr int kPiece = 8;  // columns that a lane takes

// A piece of a row, over some of its keys.
template <class Real>
struct Sums : RowTotals<Real> {
  using RowTotals<Real>::shift, RowTotals<Real>::weights, RowTotals<Real>::max_logit;

  Real values[kPiece] = {};

  JAXFLASH_DEVICE static Sums load(const Parameters& parameters, const Real* row, int column) {
    Sums sums{*reinterpret_cast<const RowTotals<Real>*>(row + parameters.partial_width() - 4)};
#pragma unroll
    for (int i = 0; i < kPiece; i += kPacket) {  // A row ends with four more numbers.
      const auto packet = *reinterpret_cast<const Packet<Real, kPacket>*>(row + column + i);
#pragma unroll
      for (int j = 0; j < kPacket; ++j) sums.values[i + j] = packet.elements[j];
    }
    return sums;
  }

  // `top` is at least the shift.
  JAXFLASH_DEVICE Real factor_for(Real top) const {
    return top == -INFINITY ? 1 : PreciseMath::exp(shift - top);
  }

  JAXFLASH_DEVICE void move_shift(Real top) {
    const Real factor = factor_for(top);
    shift = top;
    weights *= factor;
#pragma unroll
    for (Real& value : values) value *= factor;
  }

  JAXFLASH_DEVICE void add(const Sums& part) {
    const Real factor = part.factor_for(shift);
    weights += part.weights * factor;
    max_logit = larger(max_logit, part.max_logit);
#pragma unroll
    for (int i = 0; i < kPiece; ++i) values[i] += part.values[i] * factor;
  }

  // Over the lanes that are a multiple of `across` apart.
  JAXFLASH_DEVICE void add_other_lanes(int across) {
    Real top = shift;
    for (int distance = across; distance < kWarpSize; distance *= 2) {
      top = larger(top, __shfl_xor_sync(kAllLanes, top, distance));
    }
    move_shift(top);
    for (int distance = across; distance < kWarpSize; distance *= 2) {
      weights += __shfl_xor_sync(kAllLanes, weights, distance);
      max_logit = larger(max_logit, __shfl_xor_sync(kAllLanes, max_logit, distance));
#pragma unroll
      for (Real& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }

 private:
  static constexpr int kPacket = 16 / sizeof(Real);
};

template <class Real>
JAXFLASH_DEVICE void combine_item(const Parameters& parameters, const Tile<Real>& tile, int teams) {
  const TokenArray& output = parameters.call.output;
  const unsigned pieces = ceil_div(output.width, kPiece);
  const int quota = ceil_div<unsigned>(tile.rows() * pieces, teams);
  const int end = smaller<int>((tile.own_rank() + 1) * quota, tile.rows() * pieces);
  // Lanes that have no piece of their own share the others'.
  const int bits = smaller(32 - __clz(quota - 1), 5);
  const int across = 1 << bits;
  const int ways = kWarpSize >> bits;
  const int way = lane_index() >> bits;

  for (int first = tile.own_rank() * quota; first < end; first += across) {
    const int own = first + (lane_index() & (across - 1));
    const int index = smaller(own, end - 1) / pieces;
    const int column = smaller(own, end - 1) % pieces * kPiece;
    Sums<Real> sums;
    for (int rank = way; rank < teams; rank += kBatch * ways) {
      Sums<Real> parts[kBatch];
      Real top = sums.shift;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rank + i * ways >= teams) continue;
        parts[i] = Sums<Real>::load(parameters, tile.partial(index, rank + i * ways), column);
      }
#pragma unroll
      for (const auto& part : parts) top = larger(top, part.shift);
      sums.move_shift(top);
#pragma unroll
      for (const auto& part : parts) sums.add(part);
    }
    if (ways > 1) sums.add_other_lanes(across);
    if (way > 0 || own >= end) continue;
    const Row row = tile.row(index);
    const Real factor = tile.finish(row, sums, column == 0);
    with_element<Real>(parameters.call.attention.dtype, [&]<class Element>(Element) {
      Element* const target = tile.template at<Element>(output, row) + column;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        if (column + i < output.width) target[i] = static_cast<Element>(sums.values[i] * factor);
      }
      if constexpr (sizeof(Element) == 2) {  // With remainders, pieces are whole.
        const TokenArray& remainders = parameters.call.output_remainder;
        if (!remainders.data) return;
        const auto pair = [&](int i) {
          return find_remainders<Element>(sums.values[i] * factor, sums.values[i + 1] * factor);
        };
        *reinterpret_cast<uint2*>(tile.template at<int8_t>(remainders, row) + column) = {
            join_remainders<Element>(pair(0), pair(2)), join_remainders<Element>(pair(4), pair(6))};
      }
    });
  }
}

// Each warp takes some heads of the tokens that lie outside every sequence.
template <class Real>
JAXFLASH_DEVICE void fill_padding(const Parameters& parameters, int warp) {
  const ForwardCall& call = parameters.call;
  const Shape& shape = call.attention.shape;
  const int begin = parameters.plan.query_starts[0];
  const int used = parameters.plan.query_starts[shape.batch] - begin;
  const int64_t rows = int64_t{shape.queries - used} * shape.heads;
  for (int64_t row = warp; row < rows; row += gridDim.x * kCombineWarps) {
    const auto index = static_cast<int>(row / shape.heads);
    const auto head = static_cast<int>(row % shape.heads);
    const int token = index < begin ? index : index + used;
    auto* const statistics = static_cast<Real*>(lane_index() == 0 ? call.lse : call.max_logits);
    if (statistics && lane_index() < 2) statistics[shape.row_offset(0, head, token)] = -INFINITY;
    with_element<Real>(call.attention.dtype, [&]<class Element>(Element) {
      for (int column = lane_index(); column < call.output.width; column += kWarpSize) {
        call.output.at<Element>(0, token, head)[column] = static_cast<Element>(Real{0});
      }
    });
  }
}

struct CombineStorage {
  PrefixSums<kCombineWarps> prefix_sums;
  TileState states[kCombineWarps][2];  // for a worker's two slots
};

// Gives a bit for each slot that the worker fills.
JAXFLASH_DEVICE int find_cut_items(const Parameters& parameters, const Worker& worker,
                                   const PrefixSums<kCombineWarps>& prefix_sums,
                                   TileState (&states)[2]) {
  const Interval units = prefix_sums.units_of(parameters, worker.team);
  int found = 0;
#pragma unroll 1
  for (int slot = 0; slot < 2 && !units.empty(); ++slot) {
    const Item item =
        prefix_sums.share_from(parameters, slot ? units.end - 1 : units.begin, units.end).item;
    if (item.teams == 1 || (item.first_team == worker.team) != slot) continue;
    states[slot].take(parameters, worker, item);
    if (states[slot].count == 0) continue;
    states[slot].list_rows(parameters);
    found |= 1 << slot;
  }
  return found;
}

template <class Real>
__global__ void __launch_bounds__(kCombineWarps* kWarpSize, sizeof(Real) == 4 ? 5 : 1)
    combine_kernel(const __grid_constant__ Parameters parameters, const Dependency dependency) {
  CombineStorage& shared = shared_storage<CombineStorage>();
  auto& states = shared.states[warp_index()];
  shared.prefix_sums.open(parameters);
  const Worker worker(parameters, blockIdx.x * kCombineWarps + warp_index());
  const int found = worker.team < parameters.teams
                        ? find_cut_items(parameters, worker, shared.prefix_sums, states)
                        : 0;
  if (!await_previous_kernel(dependency)) return;
#pragma unroll 1
  for (int slot = 0; slot < 2; ++slot) {
    if (!(found >> slot & 1)) continue;
    combine_item(parameters, Tile<Real>(parameters, states[slot]), states[slot].item.teams);
  }
  if (parameters.plan.query_starts) fill_padding<Real>(parameters, worker.index);
}

}  // namespace jaxflash::cuda::decode
