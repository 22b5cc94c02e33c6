// Hopper's forward kernel for queries that see few keys.
//
// Such tiles are mostly beginning and end, which the persistent kernel's pipeline cannot hide. Here
// a block loads all the keys and values of its item once. Its warpgroups then take the item's
// "jobs", each 64 queries of one head, without waiting for each other.
#pragma once

#include "cuda/kernels/sm90/forward_storage.cuh"
#include "cuda/kernels/tile/online_softmax.cuh"
#include "cuda/kernels/tile/remainders.cuh"

namespace jaxflash::cuda::sm90 {

// An item is a run of queries, in all the heads that share a key head.
struct ShortItems {
  static constexpr int kStageKeys = 64;
  static constexpr int kMostStages = 4;

  int rows;        // of an item: a multiple of 64
  int runs;        // in a sequence
  int heads;       // of an item
  int stages;      // enough for any item's keys
  int groups;      // of warps, in a block
  bool is_banded;  // whether a window holds, with one diagonal for the whole sequence
  bool has_spans;  // whether anything but the arrays' ends limits a query's keys
};

struct ShortParameters {
  ForwardParameters forward;
  ShortItems items;
};

// A general one takes every option but dropout and functions.
template <class Element, int kHeadSize, bool kGeneral>
class ShortForward {
 public:
  static constexpr int kColumns = ShortItems::kStageKeys;
  static constexpr int kValueSize = kHeadSize;
  static constexpr int kMostGroups = kHeadSize == 64 || kGeneral ? 2 : 4;
  static constexpr int kBlocks = kHeadSize == 64 ? 2 : 1;  // on a multiprocessor, of the largest

  using QueryTile = SharedTile<kGroupRows, kHeadSize>;
  using KeyTile = SharedTile<kColumns, kHeadSize>;
  using Values =
      ValueStages<Element, 1, kColumns, kValueSize, panel_width(kValueSize), kValueSize == 64>;

  // Shared memory holds the barriers, then the stages, and then each group's buffers.
  struct alignas(1024) Barriers {
    Pipeline<1> queries[kMostGroups];          // one use a job
    Pipeline<ShortItems::kMostStages> stages;  // each used once
  };
  struct Stage {
    KeyTile keys;
    Values values;
  };
  struct Buffers {
    QueryTile queries;
    EpilogueBuffer<WarpTile<kValueSize>::kBytes> epilogues[kGroupWarps];
  };

  static int shared_bytes(const ShortItems& items) {
    return sizeof(Barriers) + items.stages * sizeof(Stage) + items.groups * sizeof(Buffers);
  }

  JAXFLASH_DEVICE ShortForward(const ShortParameters& parameters, std::byte* memory)
      : parameters_(parameters.forward),
        items_(parameters.items),
        attention_(parameters.forward.call.attention),
        barriers_(*reinterpret_cast<Barriers*>(memory)),
        stages_(reinterpret_cast<Stage*>(&barriers_ + 1)),
        warp_(warp_index() % kGroupWarps),
        group_(uniform(threadIdx.x / kGroupThreads)),
        buffers_(reinterpret_cast<Buffers*>(stages_ + items_.stages)[group_]) {}

  JAXFLASH_DEVICE void initialize() {
    if (threadIdx.x == 0) {
      for (auto& pipeline : barriers_.queries) pipeline.initialize(kGroupWarps);
      barriers_.stages.initialize(1);
    }
#pragma unroll 1
    for (int i = group_; i < items_.stages; i += items_.groups) {
      stages_[i].values.template initialize<kGroupThreads>();
    }
    fence_proxy();
    __syncthreads();
  }

  JAXFLASH_DEVICE void run() {
    const unsigned key_heads = attention_.shape.key_heads;
    const unsigned run = blockIdx.x / key_heads;
    key_head_ = blockIdx.x % key_heads;
    b_ = run / unsigned(items_.runs);
    const int first_row = (run - b_ * items_.runs) * items_.rows;
    const int end_row = smaller(first_row + items_.rows, attention_.shape.queries);
    Job job = moved({first_row, 0}, group_);
    if (warp_ == 0 && job.row < end_row) load_queries(job, 0);
    const Interval keys = reach_of({first_row, end_row});
    first_key_ = keys.begin / kWarpRows * kWarpRows;  // which a bias needs
    stage_count_ = clamped(ceil_div(keys.end - first_key_, kColumns), 1, items_.stages);
    const bool loads_keys = warp_ == 1 && group_ == 0;
    if (loads_keys) load_keys();

    for (int use = 0, row = -1; job.row < end_row; ++use) {
      if (job.row != row) find_spans(row = job.row);
      const Job next = moved(job, items_.groups);
      barriers_.queries[group_].consumer_wait(use);
      attend(job, [&] {
        barriers_.queries[group_].consumer_release(use);
        if (warp_ == 0 && next.row < end_row) load_queries(next, use + 1);
      });
      job = next;
    }
    // No copy may outlive the block.
    for (int i = 0; loads_keys && i < stage_count_; ++i) barriers_.stages.consumer_wait(i);
    buffers_.epilogues[warp_].drain();
  }

 private:
  static constexpr Side kSide = Side::kQueries;
  static constexpr int kTailColumns = 16;  // Lengths such as 77 and 197 end just after a stage.

  struct Job {
    int row;
    int head;  // among the item's
  };

  // What a job keeps from step to step.
  struct Rows {
    TileCoord coord;  // of this warp's part
    LogitTerms terms;
    typename Values::Sums output;
    OnlineSoftmax<Element> softmax;
    float factor;  // that makes logits of the scores
  };

  JAXFLASH_DEVICE Job moved(Job job, int count) const {
    for (job.head += count; job.head >= items_.heads; job.head -= items_.heads)
      job.row += kGroupRows;
    return job;
  }

  JAXFLASH_DEVICE int head_of(Job job) const { return key_head_ * items_.heads + job.head; }

  JAXFLASH_DEVICE TileSource queries_of(Job job) const {
    return {SequenceOrigin::of(attention_.mask.queries, b_), head_of(job), job.row};
  }

  JAXFLASH_DEVICE void load_queries(Job job, unsigned use) {
    const TileSource source = queries_of(job);
    barriers_.queries[group_].producer_acquire(use);
    barriers_.queries[group_].producer_commit(use, QueryTile::kBytes, [&](uint64_t* barrier) {
      buffers_.queries.load(parameters_.query, source, barrier);
    });
  }

  JAXFLASH_DEVICE void load_keys() {
    TileSource source{SequenceOrigin::of(attention_.mask.keys, b_), key_head_};
#pragma unroll 1
    for (int i = stage_count_ - 1; i >= 0; --i) {
      source.token = first_key_ + i * kColumns;
      barriers_.stages.producer_commit(i, 2 * KeyTile::kBytes, [&](uint64_t* barrier) {
        stages_[i].keys.load(parameters_.key, source, barrier);
        stages_[i].values.tile(0).load(parameters_.value, source, barrier);
      });
    }
  }

  // The keys outside this are hidden from all of `rows`.
  JAXFLASH_DEVICE Interval reach_of(Interval rows) const {
    const Mask& mask = attention_.mask;
    if (!items_.is_banded) return {0, mask.keys.length(b_)};
    const int64_t first = mask.diagonal<kSide>(b_, rows.begin);
    return {mask.around<kSide>(b_, first).begin,
            mask.around<kSide>(b_, first + (rows.end - 1 - rows.begin)).end};
  }

  // For the jobs whose queries start at `row`.
  JAXFLASH_DEVICE void find_spans(int row) {
    const Mask& mask = attention_.mask;
    RowSpan span{{0, mask.keys.count}};
    reach_ = span.columns;
    if (items_.has_spans) {
      const int own = row + warp_ * kWarpRows + lane_index() % kWarpRows;
      span = parameters_.plan.template span<kSide>(mask, b_, smaller(own, mask.queries.count - 1));
      reach_ = reach_of({row, smaller(row + kGroupRows, mask.queries.count)});
      __syncwarp();
    }
    reach_ = {in_uniform_register(reach_.begin), in_uniform_register(reach_.end)};
    spans_ = WarpSpans::of(span.columns);
    doubts_ = (__any_sync(kAllLanes, span.has_holes) ? Step::kCompareSegments : 0) |
              (kGeneral && mask.array.data ? Step::kReadMask : 0);
  }

  // Takes the latest keys first, as `ItemTiles` does. It calls `release()` once the queries are
  // read.
  JAXFLASH_DEVICE void attend(Job job, auto release) {
    Rows rows{{b_, head_of(job), job.row + warp_ * kWarpRows}};
    rows.factor = parameters_.scalars.scale;
    if constexpr (kGeneral) {
      rows.terms = LogitTerms::of<kSide>(attention_, parameters_.scalars, rows.coord);
    }
    const int last = stage_count_ - 1;
    const int lowest = clamped((reach_.begin - first_key_) / kColumns, 0, last);
    int stage = clamped((reach_.end - 1 - first_key_) / kColumns, lowest, last);
    clear(rows.output);
    if (stage > lowest && reach_.end - first_key_ - stage * kColumns <= kTailColumns) {
      step<kTailColumns>(rows, stage--, [] {});
    }
#pragma unroll 1
    for (; stage >= lowest; --stage) {
      step<kColumns>(rows, stage, [&] {
        if (stage == lowest) release();
      });
    }
    if (rows.coord.row < attention_.shape.queries) write_output(rows);
    __syncwarp();
  }

  template <int kWidth>
  JAXFLASH_DEVICE void step(Rows& rows, int index, auto after_products) {
    Stage& stage = stages_[index];
    TileCoord& coord = rows.coord;
    Fragment<kWidth> scores;
    barriers_.stages.consumer_wait(index);
    start_dot_products<Element>(scores, buffers_.queries, 0, stage.keys);
    coord.column = first_key_ + index * kColumns;
    const bool is_partial = doubts_ || !spans_.all_cover({coord.column, coord.column + kWidth});
    finish_products<0>(scores);
    after_products();

    PackedFragment<Element, kWidth> weights;
    if (coord.row < attention_.shape.queries) {
      if constexpr (kGeneral) {
        rows.factor =
            make_logits<Element, kSide>(attention_, parameters_.scalars, rows.terms, coord, scores);
      }
      if (is_partial) {
        visible_in<kSide, kWidth, kGeneral, false>(attention_.mask, parameters_.plan, spans_,
                                                   afresh(coord), doubts_)
            .fill_others(scores, -INFINITY);
      }
      float unused[2] = {};  // The rounded weights' sums are among the output's.
      rows.softmax.weigh_step(scores, rows.factor, rows.output, unused, weights);
    } else {
      clear(weights);
    }
    stage.values.start_sum(rows.output, true, weights, 0);
    finish_products<0>(rows.output, weights);
  }

  JAXFLASH_DEVICE void write_output(const Rows& rows) {
    const TileCoord& coord = rows.coord;
    const StoredRows stored{b_, 0, attention_.shape.queries};
    const float gain = kGeneral ? parameters_.scalars.gain_of(attention_, coord) : 1.0f;
    float factors[2];
    finish_rows(rows.softmax, parameters_.call, stored, coord, rows.factor,
                {gain * rows.softmax.unrounding(0, Values::of_weights(rows.output, 0)),
                 gain * rows.softmax.unrounding(1, Values::of_weights(rows.output, 1))},
                factors);
    const Fragment<kValueSize> sums = Values::of_values(rows.output);
    auto& epilogue = buffers_.epilogues[warp_];
    epilogue.drain();
    send_rows<Element>(epilogue, sums, factors, parameters_.output, stored, coord.head, coord.row);
    store_remainders<Element>(sums, factors, parameters_.call.output_remainder, stored, coord.head,
                              coord.row);
  }

  const ForwardParameters& parameters_;
  const ShortItems& items_;
  const Attention& attention_;
  Barriers& barriers_;
  Stage* const stages_;
  const int warp_;  // in its group
  const int group_;
  Buffers& buffers_;

  // These hold for the whole item.
  int b_;
  int key_head_;
  int first_key_;
  int stage_count_;

  // These hold for the jobs that have the same queries.
  Interval reach_;
  WarpSpans spans_;
  int doubts_;  // as a step's flags
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kMostGroups* kGroupThreads, Kernel::kBlocks)
    short_forward_kernel(const __grid_constant__ ShortParameters parameters,
                         const Dependency dependency) {
  extern __shared__ __align__(1024) std::byte memory[];
  Kernel kernel(parameters, memory);
  kernel.initialize();
  if (await_previous_kernel(dependency)) kernel.run();
}

}  // namespace jaxflash::cuda::sm90
