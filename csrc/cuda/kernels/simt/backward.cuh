// The backward pass. One kernel serves both sides: a block that owns queries sums their gradient
// and the scale's, and one that owns keys sums theirs and the values'. Where the order of additions
// may vary, the latter also adds to the queries' gradient, and the former does not run.
#pragma once

#include "core/softmax.h"
#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/simt/product.cuh"
#include "cuda/kernels/simt/row.cuh"
#include "cuda/kernels/simt/tile_iterator.cuh"

namespace jaxflash::cuda::simt {

template <class Real>
struct BackwardParameters {
  BackwardCall call;  // with only the results that this launch computes
  Plan plan;
  const Real* delta;
  Schedule schedule;
};

template <class Real>
struct alignas(16) QueryStatistics {
  Real offset;  // see softmax_offset
  Real remainder;
  Real delta;
};

// Each of the two score tiles belongs with one pair of operands, and leads to one gradient.
enum Half {
  kQueryAndKey,       // q . k, and then ds
  kValueAndCotangent  // dp, and then the probabilities that dropout keeps
};

template <class Real>
struct BackwardStorage {
  typename Tile<Real>::Scores scores[2];
  typename Tile<Real>::Stages stages;
  QueryStatistics<Real> statistics[larger(Tile<Real>::kRows, Tile<Real>::kColumns)];
};

template <class Real>
JAXFLASH_DEVICE void load_statistics(BackwardStorage<Real>& shared,
                                     const BackwardParameters<Real>& parameters, int b, int head,
                                     Interval queries) {
  static_assert(sizeof(shared.statistics) <= kThreads * sizeof(QueryStatistics<Real>));
  const int query = queries.begin + threadIdx.x;
  if (query >= queries.end) return;
  const int64_t offset = parameters.call.attention.shape.row_offset(b, head, query);
  const auto* const remainders = static_cast<const Real*>(parameters.call.lse_remainder);
  shared.statistics[threadIdx.x] = {
      softmax_offset(static_cast<const Real*>(parameters.call.lse)[offset]),
      remainders ? remainders[offset] : 0, parameters.delta[offset]};
}

// Turns one row of both score tiles into what the gradients' products need, and adds to the bias's
// gradient. Returns this thread's part of the scale's.
template <class Real, Side kRows>
JAXFLASH_DEVICE Real differentiate(BackwardStorage<Real>& shared, const BackwardCall& call,
                                   const RowSpan& span, int b, int head, int token,
                                   const Visit& visit) {
  using S = Share<Real>;
  const Attention& attention = call.attention;
  const Row<Real, kRows> row(attention, span, b, head, token, visit);
  const auto score = [&](Half half, int start, int e) -> Real& {
    return shared.scores[half].at[S::column(start, e)][S::row()];
  };
  const BiasRow<Real, kRows> bias_gradient(call.bias_gradient, b, head, token);
  Real bias_sum = 0;  // for a bias that is the same all along the row
  Real scale_sum = 0;
  GradientRuns<Real> sums{call.adds_to_captures};

  S::sweep(visit, [&](int start) {
    Real dots[kBatch], x[kBatch], slopes[kBatch], dp[kBatch], p[kBatch], dx[kBatch];
#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      x[e] = dots[e] = score(kQueryAndKey, start, e);
      dp[e] = score(kValueAndCotangent, start, e);
    }
    Real mod_scores[kBatch] = {};
    row.logits(start, x, slopes, mod_scores);

    bool keeps[kBatch];
    if (attention.dropout.seeds) {
      const Real keep_factor = static_cast<Real>(attention.dropout.keep_factor);
      row.kept(start, keeps);
#pragma unroll
      for (int e = 0; e < kBatch; ++e) dp[e] = keeps[e] ? dp[e] * keep_factor : 0;
    }

#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      // Everything else about a hidden pair may be NaN, so its zeros are selected.
      const bool is_hidden = x[e] == -Real{INFINITY};
      const auto [offset, remainder, delta] =
          shared.statistics[kRows == Side::kQueries ? S::row() : S::column(start, e)];
      const Real probability = std::exp(x[e] - offset - remainder);
      p[e] = is_hidden ? 0 : probability;
      dx[e] = is_hidden ? 0 : probability * (dp[e] - delta);
      slopes[e] = is_hidden ? 0 : slopes[e];
    }
    if constexpr (kHasScoreMod) {
      struct Pair {
        int token;
        Real score;
      };
      const auto each = [&](auto visit) {
#pragma unroll
        for (int e = 0; e < kBatch; ++e) visit(dx[e], Pair{row.token(start, e), mod_scores[e]});
      };
      update_few<JAXFLASH_SCORE_COST, Real, Pair>(each, [&](Real cotangent, Pair pair) {
        return differentiate_score_mod(attention.score, row.indices(pair.token), pair.score,
                                       cotangent, sums);
      });
    }
#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      if (kRows == Side::kQueries && x[e] != -Real{INFINITY})
        scale_sum += dx[e] * slopes[e] * dots[e];
    }
    if (attention.dropout.seeds) {
#pragma unroll
      for (int e = 0; e < kBatch; ++e) p[e] = keeps[e] ? p[e] : 0;
    }
#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      score(kQueryAndKey, start, e) = dx[e] * slopes[e];
      if (kRows == Side::kKeys) score(kValueAndCotangent, start, e) = p[e];
    }

    if (!call.bias_gradient.data) return;
#pragma unroll
    for (int e = 0; e < kBatch; ++e) {
      if (bias_gradient.stride == 0) {
        bias_sum += dx[e];
      } else if (dx[e] != 0) {
        atomicAdd(&bias_gradient[row.token(start, e)], dx[e]);
      }
    }
  });
  sums.finish();
  if (bias_sum != 0) atomicAdd(bias_gradient.data, bias_sum);
  return scale_sum;
}

template <class Real, int kRun, Side kRows>
__global__ void __launch_bounds__(kThreads, 2)
    backward_kernel(const __grid_constant__ BackwardParameters<Real> parameters,
                    const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  using S = Share<Real>;
  using Operand = Slab<Real, kRun>;
  constexpr bool kOwnsQueries = kRows == Side::kQueries;
  static_assert(sizeof(BackwardStorage<Real>) <= kSharedLimit);
  auto& shared = shared_storage<BackwardStorage<Real>>();
  const BackwardCall& call = parameters.call;
  const Attention& attention = call.attention;
  const Shape& shape = attention.shape;
  const Schedule& schedule = parameters.schedule;
  const auto [b, first_head, first_row, _] = schedule.locate<kRows, Tile<Real>::kRows>(blockIdx.x);
  const int result_head = first_head / schedule.query_heads;
  const int key_head = shape.key_head_of(first_head);
  const int token = first_row + S::row();
  const RowSpan span = parameters.plan.template span<kRows>(attention.mask, b, token);
  const TileIterator<Real, kRows> tiles(attention.mask, parameters.plan, b, first_row);
  const Real scale = attention.score.scale_of<Real>(b);
  Real scale_gradient = 0;

  for (int head = first_head; head < first_head + schedule.query_heads; ++head) {
    for (Visit visit = tiles.first(head); !visit.columns.empty();
         visit = tiles.after(head, visit)) {
      const Interval queries = kOwnsQueries ? tiles.rows() : visit.columns;
      const Interval keys = kOwnsQueries ? visit.columns : tiles.rows();
      const auto of_queries = [&](int half) {
        return Operand::of(half == kQueryAndKey ? attention.query : call.output_cotangent, b, head,
                           queries);
      };
      const auto of_keys = [&](int half) {
        return Operand::of(half == kQueryAndKey ? attention.key : attention.value, b, key_head,
                           keys);
      };

      // The loops over the halves stay rolled, to keep the kernel within the instruction cache.
#pragma unroll 1
      for (int half = 0; half < 2; ++half) {
        dot_products(shared.scores[half], kOwnsQueries ? of_queries(half) : of_keys(half),
                     kOwnsQueries ? of_keys(half) : of_queries(half), shared.stages);
      }
      load_statistics(shared, parameters, b, head, queries);
      __syncthreads();  // Scores and statistics pass to the threads of their rows.
      scale_gradient += differentiate<Real, kRows>(shared, call, span, b, head, token, visit);

      if constexpr (kOwnsQueries) {
        if (!call.query_gradient.data) continue;
        sum_over_columns(Operand::of(call.query_gradient, b, head, queries),
                         shared.scores[kQueryAndKey], of_keys(kQueryAndKey), shared.stages,
                         [&](int, Real old, Real sum) { return old + scale * sum; });
      } else {
#pragma unroll 1
        for (int half = 0; half < 2; ++half) {
          const TokenArray& result = half == kQueryAndKey ? call.key_gradient : call.value_gradient;
          const Real factor = half == kQueryAndKey      ? scale
                              : attention.dropout.seeds ? Real(attention.dropout.keep_factor)
                                                        : Real{1};
          sum_over_columns(Operand::of(result, b, result_head, keys), shared.scores[half],
                           of_queries(half), shared.stages,
                           [&](int, Real old, Real sum) { return old + factor * sum; });
        }
        if (!call.query_gradient.data) continue;
        sum_over_rows(Operand::of(call.query_gradient, b, head, queries),
                      shared.scores[kQueryAndKey], of_keys(kQueryAndKey), shared.stages, scale);
      }
    }
  }

  if (kOwnsQueries && call.scale_gradient) {
    scale_gradient = S::sum(scale_gradient);
    if (token < shape.queries && S::sharer() == 0) {
      static_cast<Real*>(call.scale_gradient)[shape.row_offset(b, first_head, token)] =
          scale_gradient;
    }
  }
}

}  // namespace jaxflash::cuda::simt
