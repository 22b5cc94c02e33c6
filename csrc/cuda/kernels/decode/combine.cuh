// The last kernel. Each worker that had a part of a cut item combines as large a part of its
// results, with a warp for each of its own warps and each of its two slots.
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

  // Over the first `lanes` lanes, among those that are a multiple of `across` apart.
  JAXFLASH_DEVICE void add_other_lanes(int across, int lanes) {
    Real top = shift;
    for (int distance = across; distance < lanes; distance *= 2) {
      top = larger(top, __shfl_xor_sync(kAllLanes, top, distance));
    }
    move_shift(top);
    for (int distance = across; distance < lanes; distance *= 2) {
      weights += __shfl_xor_sync(kAllLanes, weights, distance);
      max_logit = larger(max_logit, __shfl_xor_sync(kAllLanes, max_logit, distance));
#pragma unroll
      for (Real& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
  }

 private:
  static constexpr int kPacket = 16 / sizeof(Real);
};

template <class Element, class Real>
JAXFLASH_DEVICE void store_piece(const Real (&values)[kPiece], Real factor, Element* target,
                                 int count, int8_t* remainders) {
  if constexpr (sizeof(Element) == 2) {
    const auto pair = [&](int i) {
      return pack<Element>(values[i] * factor, values[i + 1] * factor);
    };
    const auto rest = [&](int i) {
      return find_remainders<Element>(values[i] * factor, values[i + 1] * factor);
    };
    if (remainders) {  // With these, pieces are whole.
      *reinterpret_cast<uint2*>(remainders) = {join_remainders<Element>(rest(0), rest(2)),
                                               join_remainders<Element>(rest(4), rest(6))};
    }
    if (count >= kPiece && reinterpret_cast<uintptr_t>(target) % sizeof(uint4) == 0) {
      *reinterpret_cast<uint4*>(target) = {pair(0), pair(2), pair(4), pair(6)};
      return;
    }
  }
#pragma unroll
  for (int i = 0; i < kPiece; ++i) {
    if (i < count) target[i] = static_cast<Element>(values[i] * factor);
  }
}

// The teams that share an item, as one of their workers sees them.
struct Sharing {
  int teams;
  int rank;          // of the worker's own
  int first_worker;  // that has the same rows
};

// Calls `await()` before it reads a part.
template <class Real>
JAXFLASH_DEVICE void combine_item(const Parameters& parameters, const Tile<Real>& tile,
                                  const Sharing& sharing, int split, auto await) {
  const int teams = sharing.teams;
  const ForwardCall& call = parameters.call;
  const unsigned pieces = ceil_div(call.output.width, kPiece);
  const int quota = ceil_div<unsigned>(tile.rows() * pieces, teams << parameters.split_shift);
  const int begin = ((sharing.rank << parameters.split_shift) + split) * quota;
  const int end = smaller<int>(begin + quota, tile.rows() * pieces);
  // Lanes that have no piece of their own share the others'.
  const int bits = smaller(32 - __clz(quota - 1), 5);
  const int across = 1 << bits;
  const int ways = kWarpSize >> bits;
  const int way = lane_index() >> bits;

  for (int first = begin; first < end; first += across) {
    const int own = first + (lane_index() & (across - 1));
    const int index = smaller(own, end - 1) / pieces;
    const int column = smaller(own, end - 1) % pieces * kPiece;
    const Row row = tile.row(index);
    const auto row_end = tile.end_of(row);
    const int64_t offset = tile.output_offset(row) + column;
    // The first team's part lies in its second slot.
    const Real* const first_part = parameters.partial<Real>(2 * sharing.first_worker, index);
    const int slot_size = parameters.slot_size();
    const int64_t stride = int64_t{2} * parameters.team_size() * slot_size;
    await();
    Sums<Real> sums;
    for (int rank = way; rank < teams; rank += kBatch * ways) {
      Sums<Real> parts[kBatch];
      Real top = sums.shift;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (rank + i * ways >= teams) continue;
        const int own_rank = rank + i * ways;
        parts[i] = Sums<Real>::load(
            parameters, first_part + (own_rank == 0 ? slot_size : own_rank * stride), column);
      }
#pragma unroll
      for (const auto& part : parts) top = larger(top, part.shift);
      sums.move_shift(top);
#pragma unroll
      for (const auto& part : parts) sums.add(part);
    }
    if (ways > 1) sums.add_other_lanes(across, across * smaller(ways, teams));
    if (way == 0 && own < end) {
      const Real factor = tile.finish(row_end, sums, column == 0);
      auto* const remainders = static_cast<int8_t*>(call.output_remainder.data);
      with_element<Real>(call.attention.dtype, [&]<class Element>(Element) {
        store_piece(sums.values, factor, static_cast<Element*>(call.output.data) + offset,
                    call.output.width - column, remainders ? remainders + offset : nullptr);
      });
    }
    __syncwarp();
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
  TileState states[kCombineWarps];
};

// Gives no teams unless the worker fills this slot.
JAXFLASH_DEVICE Sharing find_cut_item(const Parameters& parameters, const Worker& worker, int slot,
                                      const PrefixSums<kCombineWarps>& prefix_sums,
                                      TileState& state) {
  const Interval units = prefix_sums.units_of(parameters, worker.team);
  if (units.empty()) return {};
  Share share = prefix_sums.share_from(parameters, slot ? units.end - 1 : units.begin, units.end);
  share.units = intersection(units, share.item.units);
  if (!share.is_cut() || share.is_first() != slot) return {};
  state.take(parameters, worker, share);
  if (state.count == 0) return {};
  state.list_rows(parameters);
  const Runs runs = prefix_sums.runs_of(parameters);
  const int first_team = runs.team_of(share.item.units.begin);
  const int rank = worker.team - first_team;
  return {runs.team_of(share.item.units.end - 1) + 1 - first_team, rank,
          worker.index - rank * parameters.team_size()};
}

template <class Real>
__global__ void __launch_bounds__(kCombineWarps* kWarpSize, sizeof(Real) == 4 ? 4 : 1)
    combine_kernel(const __grid_constant__ Parameters parameters, const Dependency dependency) {
  CombineStorage& shared = shared_storage<CombineStorage>();
  TileState& state = shared.states[warp_index()];
  const int warp = blockIdx.x * kCombineWarps + warp_index();
  const Worker worker(parameters, warp / 2 >> parameters.split_shift);
  shared.prefix_sums.open(parameters);
  const auto await = [&] { static_cast<void>(await_previous_kernel(dependency)); };
  const Sharing sharing = find_cut_item(parameters, worker, warp % 2, shared.prefix_sums, state);
  if (sharing.teams > 0) {
    combine_item(parameters, Tile<Real>(parameters, state), sharing,
                 warp / 2 & (parameters.splits() - 1), await);
  }
  await();
  if (parameters.plan.query_starts) fill_padding<Real>(parameters, warp);
}

}  // namespace jaxflash::cuda::decode
