// Split-KV attention for large heads. Each scoring warp is one of decode/parameters.h's workers,
// and a block's four have the same keys: so up to 64 heads read a latent cache together.
#pragma once

#include "cuda/kernels/decode/tile.cuh"
#include "cuda/kernels/sm90/large/loading.cuh"
#include "cuda/kernels/sm90/large/scoring.cuh"
#include "cuda/kernels/sm90/large/summing.cuh"
#include "cuda/kernels/sm90/step_queue.cuh"

namespace jaxflash::cuda::sm90::large {

struct SplitKvParameters {
  TensorMap key;
  TensorMap value;
  decode::Parameters split;
};

template <class ElementType, int kHeadSize>
struct SplitKv {
  using Element = ElementType;
  using Steps = StepQueue<kLoaderLead>;
  using Tile = decode::Tile<float>;

  struct Shared {
    static constexpr int kTiles = 2;
    static constexpr bool kHasRemainders = true;
    static constexpr bool kSplitsKeys = true;

    Signals<kTiles> signals;
    Steps steps;
    decode::PrefixSums<Roles::kThreads / kWarpSize, 1> prefix_sums;  // with no room for more
    decode::TileState states[kGroupWarps];
    Tiles<kHeadSize, kTiles> tiles;
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
  using Scorer = ScoringWarp<Element, Side::kQueries, Shared>;

  // Whether several blocks read each tile of a latent cache. Otherwise its loads are the limit.
  JAXFLASH_DEVICE static bool is_compute_bound(const decode::Parameters& parameters) {
    return parameters.call.attention.is_latent() && parameters.team_tiles > kGroupWarps;
  }

  // Calls `visit(share, rows)` for each share in which the block has rows.
  JAXFLASH_DEVICE static void each_share(const decode::Parameters& parameters, Shared& shared,
                                         auto visit) {
    const decode::Worker worker(parameters, blockIdx.x * kGroupWarps);
    for (Interval left = shared.prefix_sums.units_of(parameters, worker.team); !left.empty();) {
      const decode::Share share = shared.prefix_sums.share_from(parameters, left.begin, left.end);
      left.begin = share.units.end;
      const int queries =
          parameters.plan.rows_of(parameters.call.attention.mask, share.item.b).count;
      const int first = (share.item.pass * parameters.team_tiles + worker.tile) * kWarpRows;
      const Interval rows{first, smaller(first + kTokens, queries * parameters.group)};
      if (!rows.empty()) visit(share, rows);
    }
  }

  JAXFLASH_DEVICE static void schedule(const decode::Parameters& parameters, Shared& shared) {
    const Plan& plan = parameters.plan;
    const int key_head = decode::Worker(parameters, blockIdx.x * kGroupWarps).key_head;
    Steps::Writer writer(shared.steps);
    each_share(parameters, shared, [&](const decode::Share& share, Interval rows) {
      const int b = share.item.b;
      const Interval keys = share.keys;
      const auto step_at = [&](int key) { return Step{{b, key_head * parameters.group, 0, key}}; };
      // A tile starts with a box of its own.
      const int start = keys.begin & -(plan.pages.tables ? page_box_rows(plan.pages, kTokens) : 1);
      for (int first = start; first < keys.end; first += kWarpSize * kTokens) {
        const int key = first + lane_index() * kTokens;  // Each lane classifies one tile.
        const Interval own = intersection({key, key + kTokens}, keys);
        int flags = own.end - own.begin == kTokens ? 0 : Step::kPartial;
        if (own.empty()) {
          flags = Step::kStop;
        } else if (plan.pages.tables && plan.lacks_pages(b, own)) {
          flags = Step::kPartial | Step::kFindPages;
        }
        if constexpr (kHasMaskMod) {
          const int coverage = decode::RowBounds(parameters, b, key_head, rows).coverage(own);
          if (coverage & kSomeHidden) flags |= Step::kPartial;
          if (!(coverage & kSomeVisible)) flags = Step::kStop;
        }
        writer.add_from_lanes(flags, [&](int lane) { return step_at(first + lane * kTokens); });
      }
      if (writer.is_item_empty()) {  // It gets one step past the last key, which loads zeros.
        Step step = step_at(round_up(parameters.call.attention.shape.keys, 256));
        step.flags = Step::kPartial;
        writer.add(step);
      }
      writer.end_item();
    });
    writer.stop();
  }

  JAXFLASH_DEVICE static void load_queries(const Attention& attention, const Tile& tile,
                                           Shared& shared, int warp) {
    constexpr int kAcross = Panel::kPanelWidth / 8;
    synchronize_group(0);  // Every warp has left the last ones.
#pragma unroll 1
    for (int row = lane_index() / kAcross; row < kWarpRows; row += kWarpSize / kAcross) {
      const bool is_there = row < tile.rows() && !tile.row(row).keys.empty();
      const int column = lane_index() % kAcross * 8;
      const auto* const source = is_there
                                     ? tile.at<uint16_t>(attention.query, tile.row(row)) + column
                                     : static_cast<const uint16_t*>(attention.query.data);
      const uint32_t target = shared.tiles.rows.panels[0].address(warp * kWarpRows + row, column);
#pragma unroll
      for (int offset = 0; offset < kHeadSize; offset += Panel::kPanelWidth) {
        start_copy<16>(Panel::moved(target, 0, offset), source + offset,
                       is_there && column + offset < attention.query.width);
      }
    }
    finish_copies();
    fence_proxy();
    synchronize_group(0);
  }

  JAXFLASH_DEVICE static void make_logits(const decode::Parameters& parameters, const Tile& tile,
                                          Interval keys, const Step& step, Scores& scores) {
    using Bits = FragmentBits<kTokens>;
    const int first = step.coord.column;
    const auto word = Bits::before(keys.end - first) & ~Bits::before(keys.begin - first);
    Bits present{{word, word}};
    if (step.flags & Step::kFindPages) find_pages(parameters.plan.pages, step.coord, present);
    tile.make_logits<FastMath>([&](auto visit) {
      scores.each([&](float& x, int half, int slot) {
        visit(x, decode::Pair{tile.row(row_in_warp(half)),
                              first + lane_column() + slot_column(slot), present.has(0, slot)});
      });
    });
    __syncwarp();
  }

  JAXFLASH_DEVICE static void finish(const ForwardCall& call, const Tile& tile,
                                     const PostedSoftmax<Element>& softmax, float factor,
                                     Scorer& scorer) {
    RowTargets targets{.width = call.output.width};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto totals = decode::totals_of(softmax, half, factor);
      targets.factors[half] = softmax.unrounding(half);
      const int index = row_in_warp(half);
      if (index < tile.rows() && tile.is_cut()) {
        targets.rows[half] = tile.leave(index, totals, lane_column() == 0);
      } else if (index < tile.rows()) {
        const decode::Row& row = tile.row(index);
        targets.factors[half] *= tile.finish(tile.end_of(row), totals, lane_column() == 0);
        targets.rows[half] = tile.at<uint16_t>(call.output, row);
        if (call.output_remainder.data)
          targets.remainders[half] = tile.at<int8_t>(call.output_remainder, row);
      }
      __syncwarp();
    }
    scorer.post_result(targets, tile.is_cut() ? Notice::kPartialResult : Notice::kResult);
  }

  JAXFLASH_DEVICE static void score(const decode::Parameters& parameters, Shared& shared,
                                    int warp) {
    const Attention& attention = parameters.call.attention;
    decode::TileState& state = shared.states[warp];
    const Tile tile(parameters, state);
    Scorer scorer(shared, attention.is_latent(),
                  is_compute_bound(parameters) ? Pace::kHalfLate : Pace::kAtOnce, warp);
    unsigned step = 0;
    each_share(parameters, shared, [&](const decode::Share& share, Interval) {
      state.take(parameters, {parameters, blockIdx.x * kGroupWarps + warp}, share);
      const bool has_rows = uniform(tile.rows()) > 0;
      if (has_rows) tile.list_rows<true>();
      const float scale = tile.scale();
      const bool scales_first = parameters.has_options || !can_defer(scale);
      const float factor = scales_first ? 1 : scale;
      load_queries(attention, tile, shared, warp);
      PostedSoftmax<Element> softmax;
      for (bool is_last = false; !is_last; ++step) {
        Scores scores;
        Step current;
        bool is_plain;
        scorer.multiply(scores, step, [&] {
          softmax.catch_up();
          current.flags = shared.steps.wait(step);
          current.coord = shared.steps.coord_of(step);
          const int first = current.coord.column;
          is_plain =
              !(current.flags & Step::kPartial) && state.plain.covers({first, first + kTokens});
        });
        is_last = current.flags & Step::kLast;
        if (!has_rows) {
          typename Scorer::Weights zeros;
          clear(zeros);
          scorer.post(zeros, 1, 1, is_last);
          continue;
        }
        if (__builtin_expect(scales_first || !is_plain, false)) {
          scores.each(
              [by = scales_first ? scale : 1](float& x, int, int) { x = __fmul_rn(x, by); });
          make_logits(parameters, tile, share.keys, current, scores);
        }
        softmax.post(scorer, scores, factor, is_last, [&](auto& weights) {
          if (!(kPossibleOptions & kDropout) || !attention.dropout.seeds) return;
          const int own_key = current.coord.column + lane_column();
          weights.keep_only([&](int half, int slot) {
            return tile.keeps(tile.row(row_in_warp(half)), own_key + slot_column(slot));
          });
        });
      }
      softmax.catch_up();
      finish(parameters.call, tile, softmax, factor, scorer);
      __syncwarp();  // Every lane has left the tile's state.
    });
    scorer.stop();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Roles::kThreads, 1)
    splitkv_kernel(const __grid_constant__ SplitKvParameters parameters,
                   const Dependency dependency) {
  using Shared = typename Kernel::Shared;
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  const decode::Parameters& split = parameters.split;
  const Attention& attention = split.call.attention;
  if (threadIdx.x == 0) {
    shared.steps.initialize();
    shared.signals.initialize();
  }
  fence_proxy();
  if (!await_previous_kernel(dependency)) return;
  shared.prefix_sums.open(split);
  const auto loaders = [&] { return KeyLoaders(attention, split.plan, shared); };
  Roles::take([&] { Kernel::schedule(split, shared); },
              [&] { loaders().load_keys(parameters.key, [](const Step&) {}); },
              [&](int index) {
                loaders().assist(parameters.key, parameters.value, index,
                                 Kernel::is_compute_bound(split));
              },
              [&](int warp) JAXFLASH_INLINED {
                if (warp < kGroupWarps) return Kernel::score(split, shared, warp);
                SummingWarp<typename Kernel::Element, Side::kQueries, Shared>(
                    shared, attention.is_latent(), warp - kGroupWarps)
                    .run();
              });
}

}  // namespace jaxflash::cuda::sm90::large
