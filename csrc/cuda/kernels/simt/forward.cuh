// The forward pass: a block owns a tile of queries, and keeps their running output in the result.
// With `kIsInvariant` it takes paged calls too.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/simt/invariant.cuh"
#include "cuda/kernels/simt/product.cuh"
#include "cuda/kernels/simt/row.cuh"
#include "cuda/kernels/simt/tile_iterator.cuh"

namespace jaxflash::cuda::simt {

struct ForwardParameters {
  ForwardCall call;
  Plan plan;
  Schedule schedule;
};

template <class Real>
struct ForwardStorage {
  typename Tile<Real>::Scores scores;
  typename Tile<Real>::Stages stages;
  // For each row: output = output * old_factor + this tile's sum * new_factor. With
  // `kIsInvariant` the second multiplies both terms, so that it may as well come in a later tile.
  Real old_factors[Tile<Real>::kRows];
  Real new_factors[Tile<Real>::kRows];
  KeyPlaces<Real> places;  // with `kIsInvariant`
};

template <class Real>
struct OnlineSoftmax {
  Real maximum = -Real{INFINITY};
  Real sum = 0;

  // Turns the row's dot products into weights. Returns what earlier weights must be multiplied by.
  JAXFLASH_DEVICE Real advance(ForwardStorage<Real>& shared, const Row<Real, Side::kQueries>& row,
                               const Visit& visit, bool has_dropout) {
    using S = Share<Real>;
    const auto score = [&](int start, int e) -> Real& {
      return shared.scores.at[S::column(start, e)][S::row()];
    };
    Real top = maximum;
    S::sweep(visit, [&](int start) {
      Real x[kBatch];
      Real slopes[kBatch];
      Real mod_scores[kBatch];
#pragma unroll
      for (int e = 0; e < kBatch; ++e) x[e] = score(start, e);
      row.logits(start, x, slopes, mod_scores);
#pragma unroll
      for (int e = 0; e < kBatch; ++e) {
        if (kIsInvariant && shared.places.is_absent(S::column(start, e))) x[e] = -Real{INFINITY};
        score(start, e) = x[e];
        top = std::fmax(top, x[e]);
      }
    });
    top = S::maximum(top);

    const Real offset = softmax_offset(top);
    Real tile_sum = 0;
    S::sweep(visit, [&](int start) {
      Real weights[kBatch];
      Real batch_sum = 0;
#pragma unroll
      for (int e = 0; e < kBatch; ++e) {
        weights[e] = std::exp(score(start, e) - offset);
        batch_sum += weights[e];
      }
      tile_sum += batch_sum;
      if (has_dropout) {
        bool keeps[kBatch];
        row.kept(start, keeps);
#pragma unroll
        for (int e = 0; e < kBatch; ++e) weights[e] = keeps[e] ? weights[e] : 0;
      }
#pragma unroll
      for (int e = 0; e < kBatch; ++e) score(start, e) = weights[e];
    });

    const Real rescale = std::exp(maximum - offset);
    maximum = top;
    sum = std::fma(sum, rescale, S::sum(tile_sum));
    return rescale;
  }
};

template <class Real, int kRun>
__global__ void __launch_bounds__(kThreads, 2)
    forward_kernel(const __grid_constant__ ForwardParameters parameters,
                   const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  using S = Share<Real>;
  using Operand = Slab<Real, kRun>;
  static_assert(sizeof(ForwardStorage<Real>) <= kSharedLimit);
  auto& shared = shared_storage<ForwardStorage<Real>>();
  const ForwardCall& call = parameters.call;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const Plan& plan = parameters.plan;
  const Schedule& schedule = parameters.schedule;
  constexpr int kRows = Tile<Real>::kRows;
  if (kIsInvariant && blockIdx.x >= schedule.count(plan)) return;
  const auto item = kIsInvariant ? schedule.locate_queries<kRows>(plan, blockIdx.x)
                                 : schedule.locate<Side::kQueries, kRows>(blockIdx.x);
  const int b = item.b, head = item.head;
  const int key_head = shape.key_head_of(head);
  const int query = item.row + S::row();
  const StoredRows stored =
      kIsInvariant ? plan.rows_of(attention.mask, b) : StoredRows{b, 0, shape.queries};
  const RowSpan span = plan.span<Side::kQueries>(attention.mask, b, query);
  const std::conditional_t<kIsInvariant, InvariantTiles<Real>, TileIterator<Real, Side::kQueries>>
      tiles(attention.mask, plan, b, item.row);
  const bool has_dropout = attention.dropout.seeds != nullptr;
  const Real sink = per_head<Real>(attention.score.sinks, shape, b, head, -Real{INFINITY});
  const auto rows_in = [&](const TokenArray& array) {
    const Interval rows = tiles.rows();
    return Operand::of(array, stored.batch, head,
                       {stored.first + rows.begin, stored.first + rows.end});
  };
  const auto columns_in = [&](const TokenArray& array, int width, const Visit& visit) {
    if constexpr (kIsInvariant) {
      return shared.places.template slab_of<kRun>(array, attention.key_dtype, key_head, width,
                                                  visit);
    } else {
      return Operand::of(array, b, key_head, visit.columns);
    }
  };

  OnlineSoftmax<Real> softmax;
  for (Visit visit = tiles.first(head), next; !visit.columns.empty(); visit = next) {
    if constexpr (kIsInvariant) shared.places.find(attention.mask, plan, b, visit);
    dot_products(shared.scores, rows_in(attention.query),
                 columns_in(attention.key, shape.head_size, visit), shared.stages);
    __syncthreads();  // The dot products pass from the threads that made them to their rows'.

    const bool sits_out = kIsInvariant && !InvariantTiles<Real>::takes_part(span, visit);
    Real old_factor = softmax.advance(
        shared, {attention, sits_out ? RowSpan{} : RowSpan{span}, b, head, query, visit}, visit,
        has_dropout);
    Real new_factor = 1;
    next = tiles.after(head, visit);
    if (next.columns.empty()) {  // The last tile also normalises the output.
      new_factor = finish_row(softmax.maximum, softmax.sum, sink).output_factor;
      if (has_dropout) new_factor *= static_cast<Real>(attention.dropout.keep_factor);
      if constexpr (kIsInvariant) {
        new_factor *= attention.score.value_descales.of<Real>(b, key_head);
      } else {
        old_factor *= new_factor;
      }
    }
    if (S::sharer() == 0) {
      shared.old_factors[S::row()] = old_factor;
      shared.new_factors[S::row()] = new_factor;
    }

    sum_over_columns(rows_in(call.output), shared.scores,
                     columns_in(attention.value, shape.value_size, visit), shared.stages,
                     [&](int row, Real old, Real sum) {
                       const Real factor = shared.new_factors[row];
                       if constexpr (kIsInvariant) {  // A hidden tile too would turn -0 into 0.
                         return (std::fma(old, shared.old_factors[row], sum) + 0) * factor;
                       } else {
                         return old * shared.old_factors[row] + sum * factor;
                       }
                     });
  }
  if (query >= stored.count || S::sharer() != 0) return;
  const FinishedRow<Real> finished = finish_row(softmax.maximum, softmax.sum, sink);
  const int64_t offset = shape.row_offset(stored.batch, head, stored.first + query);
  static_cast<Real*>(call.lse)[offset] = finished.lse;
  if (call.max_logits) static_cast<Real*>(call.max_logits)[offset] = softmax.maximum;
  if (call.lse_remainder) static_cast<Real*>(call.lse_remainder)[offset] = finished.lse_remainder;
}

}  // namespace jaxflash::cuda::simt
