// The split-KV kernel that takes any type and head size, on the FMA units.
//
// A warp reads one token at a time, each lane a few of its columns. For the softmax each lane has
// one key.
#pragma once

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/head_dims.h"
#include "cuda/kernels/common/math.cuh"
#include "cuda/kernels/decode/tile.cuh"

namespace jaxflash::cuda::simt {

inline constexpr int kSplitWarps = 4;

// Of a kernel for heads up to `width`: as many as leave their queries and sums in registers.
template <class Real>
JAXFLASH_INLINE constexpr int split_rows(int width) {
  return width <= kLargestUsualHead ? 4 : 16 / sizeof(Real);
}

template <class Real, class Combine>
JAXFLASH_DEVICE Real over_lanes(Real x, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    x = combine(x, __shfl_xor_sync(kAllLanes, x, distance));
  }
  return x;
}

template <class Real>
JAXFLASH_DEVICE Real sum_of_lanes(Real x) {
  return over_lanes(x, [](Real a, Real b) { return a + b; });
}

template <class Real, class Element, int kLaneColumns>
JAXFLASH_DEVICE void load_columns(const Element* source, int width, Real (&columns)[kLaneColumns]) {
#pragma unroll
  for (int i = 0; i < kLaneColumns; ++i) {
    const int column = i * kWarpSize + lane_index();
    columns[i] = column < width ? to_real<Real>(source[column]) : 0;
  }
}

// Calls `visit(lane, columns)` for each lane's token that is present.
template <int kLaneColumns, class Real, class Visit>
JAXFLASH_DEVICE void each_token(const decode::Tile<Real>& tile, const TokenArray& array,
                                DType dtype, int own_token, Visit visit) {
  const auto read = [&]<class Element>(Element) {
    const Element* const first = tile.template first_token<Element>(array);
#pragma unroll(kLaneColumns* kWarpSize <= kLargestUsualHead ? 2 : 1)
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const int token = __shfl_sync(kAllLanes, own_token, lane);
      Real columns[kLaneColumns];
      load_columns(first + token * array.token_stride(), token < 0 ? 0 : array.width, columns);
      visit(lane, columns);
    }
  };
  if (dtype == DType::kFloat8) return read(Float8{});
  with_element<Real>(dtype, read);
}

template <class Real, int kWidth>
JAXFLASH_DEVICE void attend(const ForwardCall& call, const decode::Tile<Real>& tile,
                            Interval keys) {
  constexpr int kSplitRows = split_rows<Real>(kWidth);
  constexpr int kLaneColumns = kWidth / kWarpSize;
  const Attention& attention = call.attention;
  const auto each_row = [](auto visit) {
#pragma unroll
    for (int r = 0; r < kSplitRows; ++r) visit(r);
  };
  tile.list_rows();
  const decode::MaskSlices slices = tile.slice(keys);
  Real queries[kSplitRows][kLaneColumns];
  Real sums[kSplitRows][kLaneColumns];
  Real maxima[kSplitRows];
  Real weight_sums[kSplitRows];  // this lane's share
  each_row([&](int r) {
    with_element<Real>(attention.dtype, [&]<class Element>(Element) {
      load_columns(tile.template at<Element>(attention.query, tile.row(r)), attention.query.width,
                   queries[r]);
    });
#pragma unroll
    for (Real& sum : sums[r]) sum = 0;
    maxima[r] = -INFINITY;
    weight_sums[r] = 0;
  });
  const Real scale = tile.scale();

  for (int first = keys.begin; first < keys.end; first += kWarpSize) {
    const int key = first + lane_index();
    const int token = tile.token_of(key, tile.entry_of(first, keys, slices));
    if (kHasMaskMod && __all_sync(kAllLanes, token < 0)) continue;
    Real scores[kSplitRows] = {};
    each_token<kLaneColumns>(tile, attention.key, attention.key_dtype, token,
                             [&](int lane, const auto& columns) {
                               each_row([&](int r) {
                                 Real product = 0;
#pragma unroll
                                 for (int i = 0; i < kLaneColumns; ++i)
                                   product += queries[r][i] * columns[i];
                                 product = sum_of_lanes(product);
                                 if (lane == lane_index()) scores[r] = product * scale;
                               });
                             });
    tile.template make_logits<FullMath>([&](auto visit) {
      each_row([&](int r) { visit(scores[r], decode::Pair{tile.row(r), key, token >= 0}); });
    });
    each_row([&](int r) {
      const Real top =
          over_lanes(fmax(scores[r], maxima[r]), [](Real a, Real b) { return fmax(a, b); });
      const Real shift = top == -INFINITY ? 0 : top;
      const Real correction = std::exp(maxima[r] - shift);
      maxima[r] = top;
      scores[r] = std::exp(scores[r] - shift);
      weight_sums[r] = weight_sums[r] * correction + scores[r];
      if (attention.dropout.seeds && !tile.keeps(tile.row(r), key)) scores[r] = 0;
#pragma unroll
      for (Real& sum : sums[r]) sum *= correction;
    });
    each_token<kLaneColumns>(tile, attention.value, attention.key_dtype, token,
                             [&](int lane, const auto& columns) {
                               each_row([&](int r) {
                                 const Real weight = __shfl_sync(kAllLanes, scores[r], lane);
#pragma unroll
                                 for (int i = 0; i < kLaneColumns; ++i)
                                   sums[r][i] += weight * columns[i];
                               });
                             });
  }

  each_row([&](int r) {
    const decode::RowTotals<Real> totals{maxima[r], sum_of_lanes(weight_sums[r]), maxima[r]};
    if (r >= tile.rows()) return;
    const auto store = [&]<class Element>(Element* target, Real factor) {
#pragma unroll
      for (int i = 0; i < kLaneColumns; ++i) {
        const int column = i * kWarpSize + lane_index();
        if (column < call.output.width) target[column] = static_cast<Element>(sums[r][i] * factor);
      }
    };
    if (tile.is_cut()) return store(tile.leave(r, totals, lane_index() == 0), 1);
    const Real factor = tile.finish(tile.end_of(tile.row(r)), totals, lane_index() == 0);
    with_element<Real>(attention.dtype, [&]<class Element>(Element) {
      store(tile.template at<Element>(call.output, tile.row(r)), factor);
    });
  });
}

template <class Real, int kWidth>
__global__ void __launch_bounds__(kSplitWarps* kWarpSize)
    splitkv_kernel(const __grid_constant__ decode::Parameters parameters,
                   const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  shared_storage<decode::SplitKvStorage<kSplitWarps>>().each_share<Real>(
      parameters,
      [&](const auto& tile, Interval keys) { attend<Real, kWidth>(parameters.call, tile, keys); });
}

}  // namespace jaxflash::cuda::simt
