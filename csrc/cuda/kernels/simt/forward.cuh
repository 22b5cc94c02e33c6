// The forward pass: a block owns a tile of queries, and keeps their running output in the result.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/schedule.cuh"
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
  // For each row: output = output * old_factor + this tile's sum * new_factor.
  Real old_factors[Tile<Real>::kRows];
  Real new_factors[Tile<Real>::kRows];
};

template <class Real>
struct OnlineSoftmax {
  Real maximum = -Real{INFINITY};
  Real sum = 0;

  // Turns the row's dot products into weights. Returns what earlier weights must be multiplied by.
  JAXFLASH_DEVICE Real advance(typename Tile<Real>::Scores& scores,
                               const Row<Real, Side::kQueries>& row, const Visit& visit,
                               bool has_dropout) {
    using S = Share<Real>;
    const auto score = [&](int start, int e) -> Real& {
      return scores.at[S::column(start, e)][S::row()];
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
    sum = sum * rescale + S::sum(tile_sum);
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
  const auto [b, head, first_row, _] =
      parameters.schedule.locate<Side::kQueries, Tile<Real>::kRows>(blockIdx.x);
  const int key_head = shape.key_head_of(head);
  const int query = first_row + S::row();
  const RowSpan span = parameters.plan.span<Side::kQueries>(attention.mask, b, query);
  const TileIterator<Real, Side::kQueries> tiles(attention.mask, parameters.plan, b, first_row);
  const bool has_dropout = attention.dropout.seeds != nullptr;
  const Real sink = per_head<Real>(attention.score.sinks, shape, b, head, -Real{INFINITY});

  OnlineSoftmax<Real> softmax;
  for (Visit visit = tiles.first(head), next; !visit.columns.empty(); visit = next) {
    dot_products(shared.scores, Operand::of(attention.query, b, head, tiles.rows()),
                 Operand::of(attention.key, b, key_head, visit.columns), shared.stages);
    __syncthreads();  // The dot products pass from the threads that made them to their rows'.

    Real old_factor = softmax.advance(shared.scores, {attention, span, b, head, query, visit},
                                      visit, has_dropout);
    Real new_factor = 1;
    next = tiles.after(head, visit);
    if (next.columns.empty()) {  // The last tile also normalises the output.
      new_factor = finish_row(softmax.maximum, softmax.sum, sink).output_factor;
      if (has_dropout) new_factor *= static_cast<Real>(attention.dropout.keep_factor);
      old_factor *= new_factor;
    }
    if (S::sharer() == 0) {
      shared.old_factors[S::row()] = old_factor;
      shared.new_factors[S::row()] = new_factor;
    }

    sum_over_columns(Operand::of(call.output, b, head, tiles.rows()), shared.scores,
                     Operand::of(attention.value, b, key_head, visit.columns), shared.stages,
                     [&](int row, Real old, Real sum) {
                       return old * shared.old_factors[row] + sum * shared.new_factors[row];
                     });
  }
  if (query >= shape.queries || S::sharer() != 0) return;
  const FinishedRow<Real> finished = finish_row(softmax.maximum, softmax.sum, sink);
  const int64_t offset = shape.row_offset(b, head, query);
  static_cast<Real*>(call.lse)[offset] = finished.lse;
  if (call.max_logits) static_cast<Real*>(call.max_logits)[offset] = softmax.maximum;
  if (call.lse_remainder) static_cast<Real*>(call.lse_remainder)[offset] = finished.lse_remainder;
}

}  // namespace jaxflash::cuda::simt
