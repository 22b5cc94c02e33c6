// Cuts a call into tasks. Every element of a result belongs to one task, so none needs a lock.
#include "cpu/dispatch.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "cpu/cut.h"
#include "cpu/forward_plan.h"
#include "cpu/instruction_set.h"
#include "cpu/kernels.h"
#include "cpu/segments.h"

namespace jaxflash::cpu {
namespace {

// A thread is worth waking for this many multiply-adds.
constexpr double kWorkPerThread = 1e6;
// With this many tasks each, threads end at about the same time even when tasks are unequal.
constexpr int kTasksPerThread = 8;

Threads worthwhile(const Threads& threads, double work) {
  const double count = clamped<double>(work / kWorkPerThread, 1, larger(threads.count, 1));
  return {static_cast<int>(count), threads.schedule};
}

double backward_work(const Shape& shape) {
  // A few queries cost as much as a whole vector of them.
  return 1.0 * shape.batch * shape.heads * larger(shape.queries, 16) * shape.keys *
         (1.0 * shape.head_size + shape.value_size);
}

// Cuts the keys no finer than `threads` need, since each piece reads the queries again.
Cut cut_keys(const Shape& shape, int64_t tasks_per_piece, const Threads& threads) {
  const int64_t pieces =
      ceil_div<int64_t>(kTasksPerThread * threads.count, larger<int64_t>(tasks_per_piece, 1));
  const int step = static_cast<int>(ceil_div<int64_t>(shape.keys, pieces));
  return {shape.keys, round_up(larger(step, 1), kTileKeys)};
}

// One block of one head's queries a task. Later blocks go first: when causal, they take longest.
template <class Run>
void for_query_blocks(const Threads& threads, const Shape& shape, const Run& run) {
  const Cut queries{shape.queries, kBlockQueries};
  const int blocks = queries.pieces();
  run_tasks(threads, int64_t{shape.batch} * shape.heads * blocks, [&](int64_t i, Scratch& scratch) {
    const int head = static_cast<int>(i / blocks % shape.heads);
    const int b = static_cast<int>(i / blocks / shape.heads);
    run({b, {head, head + 1}, queries.piece(blocks - 1 - i % blocks), {0, shape.keys}}, scratch);
  });
}

// One piece of one key head's keys a task.
template <class Run>
void for_key_pieces(const Threads& threads, const Shape& shape, Cut keys, const Run& run) {
  const int64_t groups = int64_t{shape.batch} * shape.key_heads;
  run_tasks(threads, groups * keys.pieces(), [&](int64_t i, Scratch& scratch) {
    const Cut heads{shape.heads, shape.heads / shape.key_heads};
    const int b = static_cast<int>(i % groups / shape.key_heads);
    run({b, heads.piece(i % shape.key_heads), {0, shape.queries}, keys.piece(i / groups)}, scratch);
  });
}

// One piece of one plane of the bias a task, which goes through everything that reads the piece.
template <class Run>
void for_bias_pieces(const Threads& threads, const Shape& shape, const BiasView& bias,
                     const Run& run) {
  const Cut heads = bias.heads > 1 ? Cut{shape.heads, 1} : whole(shape.heads);
  const Cut queries = bias.queries > 1 ? Cut{shape.queries, kBlockQueries} : whole(shape.queries);
  const int64_t rows = int64_t{bias.batch} * heads.pieces() * queries.pieces();
  const Cut keys = bias.keys > 1 ? cut_keys(shape, rows, threads) : whole(shape.keys);
  run_tasks(threads, rows * keys.pieces(), [&](int64_t i, Scratch& scratch) {
    const auto next = [&](const Cut& cut) {
      const Interval piece = cut.piece(i % cut.pieces());
      i /= cut.pieces();
      return piece;
    };
    Part part{0, next(heads), next(queries), next(keys)};
    const int repeat = bias.batch_repeat;
    for (int first = static_cast<int>(i) * repeat; first < shape.batch;
         first += bias.batch * repeat) {
      for (part.b = first; part.b < first + repeat; ++part.b) {
        scratch.release();
        run(part, scratch);
      }
    }
  });
}

// One task a key head computes all three gradients with five matrix products a tile. Separate
// passes for queries and keys take seven, but can keep any number of threads busy.
bool prefers_one_pass(const Shape& shape, const Threads& threads) {
  const int64_t groups = int64_t{shape.batch} * shape.key_heads;
  return 5 * round_up<int64_t>(groups, threads.count) <= 7 * groups;
}

void clear(void* data, int64_t elements, DType dtype) {
  if (data && elements > 0) std::memset(data, 0, elements * size_of(dtype));
}

Prepared prepare(const Attention& attention, const Mods& mods, const Kernels& kernel) {
  return {SegmentIndex(attention), Functions(mods, attention.shape, attention.dtype, kernel.loops)};
}

// Runs a block's segments one at a time, since each has tiles of its own.
template <class Run>
void for_segments(const Mask& mask, ForwardTask task, const Run& run) {
  const Interval block = task.part.queries;
  bool is_done[kBlockQueries] = {};
  for (int first = block.begin; first < block.end; ++first) {
    if (is_done[first - block.begin]) continue;
    task.part.segment = larger(mask.queries.segment(task.part.b, first), -1);
    for (int query = first; query < block.end; ++query) {
      if (!task.part.has_query(mask, query)) continue;
      is_done[query - block.begin] = true;
      task.part.queries = {first, query + 1};
    }
    run(task);
  }
}

void run_plan(const ForwardCall& call, const Mods& mods, const ForwardPlan& plan,
              const Threads& threads) {
  const Kernels& kernel = kernels();
  const Prepared prepared = prepare(call.attention, mods, kernel);
  run_tasks(worthwhile(threads, plan.work()), plan.tasks(), [&](int64_t i, Scratch& scratch) {
    const auto run = [&](const ForwardTask& task) {
      scratch.release();
      kernel.forward(call, prepared, task, scratch);
    };
    if (call.attention.is_invariant && call.attention.mask.queries.segments) {
      for_segments(call.attention.mask, plan.task(i), run);
    } else {
      run(plan.task(i));
    }
  });
  if (plan.merges().empty()) return;
  run_tasks(worthwhile(threads, plan.merge_work()), plan.merges().size(), [&](int64_t i, Scratch&) {
    const ForwardPlan::Merge merge = plan.merges()[i];
    kernel.merge(call, plan.task(merge.first_task), merge.pieces);
  });
}

// Writes the results of a ragged batch's tokens that lie in no sequence.
template <class Real>
void pad(const ForwardCall& call, Interval tokens) {
  const Shape& shape = call.attention.shape;
  const int64_t stride = call.output.token_stride();
  const DType dtype = call.attention.dtype;
  clear(static_cast<std::byte*>(call.output.data) + tokens.begin * stride * size_of(dtype),
        (tokens.end - tokens.begin) * stride, dtype);
  for (void* result : {call.lse, call.max_logits}) {
    for (int head = 0; result && head < shape.heads; ++head) {
      Real* row = static_cast<Real*>(result) + shape.row_offset(0, head, 0);
      std::fill(row + tokens.begin, row + tokens.end, -INFINITY);
    }
  }
}

bool has_rows(const Shape& shape) { return shape.heads > 0 && shape.queries > 0; }

}  // namespace

void forward(const ForwardCall& call, const Mods& mods, const Threads& threads) {
  if (!has_rows(call.attention.shape)) return;
  run_plan(call, mods, ForwardPlan(call.attention, nullptr, nullptr), threads);
}

void paged(const PagedCall& call, const Mods& mods, const Threads& threads) {
  const Attention& attention = call.forward.attention;
  if (!has_rows(attention.shape)) return;
  const ForwardPlan plan(attention, &call.pages, call.query_starts);
  run_plan(call.forward, mods, plan, threads);
  if (!call.query_starts) return;
  const auto write_padding = attention.dtype == DType::kFloat64 ? pad<double> : pad<float>;
  write_padding(call.forward, {0, plan.tokens().begin});
  write_padding(call.forward, {plan.tokens().end, attention.shape.queries});
}

void backward(const BackwardCall& call, const Mods& mods, const Threads& all_threads) {
  const Shape& shape = call.attention.shape;
  const Threads threads = worthwhile(all_threads, backward_work(shape));
  const Kernels& kernel = kernels();
  const Prepared prepared = prepare(call.attention, mods, kernel);
  GradientSums sums(mods, real_scalar(call.attention.dtype));
  const auto computing = [&](Gradients gradients) {
    return [&, gradients](const Part& part, Scratch& scratch) {
      kernel.backward(call, prepared, part, gradients, scratch);
    };
  };

  const BiasView& bias = call.bias_gradient;
  clear(bias.data, int64_t{bias.batch} * bias.heads * bias.queries * bias.keys,
        real_type(call.attention.dtype));
  if (shape.heads == 0) {
    for (const TokenArray& gradient : {call.key_gradient, call.value_gradient}) {
      clear(gradient.data, gradient.token_stride() * shape.keys * shape.batch,
            call.attention.dtype);
    }
    sums.write();
    return;
  }

  GradientSums* of_captures = sums.is_wanted() ? &sums : nullptr;
  const bool of_queries = call.query_gradient.data || call.scale_gradient;
  const bool of_keys = call.key_gradient.data || call.value_gradient.data;
  // The bias's gradient comes along with the query's if no two of those tasks share an element.
  const bool of_bias = bias.data && of_queries && bias.batch == shape.batch &&
                       bias.heads == shape.heads && bias.queries == shape.queries;

  if (of_queries && of_keys && shape.keys > 0 && prefers_one_pass(shape, threads)) {
    for_key_pieces(threads, shape, whole(shape.keys),
                   computing({true, true, of_bias, of_captures}));
  } else {
    if (of_queries || of_captures) {
      for_query_blocks(threads, shape, computing({of_queries, false, of_bias, of_captures}));
    }
    if (of_keys) {
      const Cut keys = cut_keys(shape, int64_t{shape.batch} * shape.key_heads, threads);
      for_key_pieces(threads, shape, keys, computing({.of_keys = true}));
    }
  }
  if (bias.data && !of_bias) for_bias_pieces(threads, shape, bias, computing({.of_bias = true}));
  sums.write();
}

}  // namespace jaxflash::cpu
