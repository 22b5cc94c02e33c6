// The split-KV kernel on tensor cores, for a 16-bit query and heads that are multiples of 16 bytes.
//
// A warp works alone: it keeps its tile's queries in registers, and streams keys and values through
// stages of its own in shared memory. FP8 is widened to float16 on its way to the tensor cores.
// With `kSharers` above 1, each warp has only `kWidth` of a worker's columns: see sharers.cuh.
#pragma once

#include "cuda/kernels/common/dependent_launch.cuh"
#include "cuda/kernels/decode/sharers.cuh"
#include "cuda/kernels/decode/splits.cuh"
#include "cuda/kernels/decode/tile.cuh"
#include "cuda/kernels/sm80/mma.cuh"
#include "cuda/kernels/tile/online_softmax.cuh"
#include "cuda/kernels/tile/remainders.cuh"

namespace jaxflash::cuda::sm80 {

template <class Stored, int kWidth, int kWarpsValue, int kSharers = 1, bool kIsLatent = false>
struct SplitKv {
  using Tile = decode::Tile<float>;
  static constexpr bool kWidens = std::is_same_v<Stored, Float8>;
  using Element = std::conditional_t<kWidens, __half, Stored>;

  static constexpr int kRowBytes = kWidth * sizeof(Stored);
  static constexpr int kKeys = kWidth <= 128 || (kIsLatent && kWidens) ? 32 : 16;
  static constexpr unsigned kAllKeys = kAllLanes >> (kWarpSize - kKeys);  // a bit for each
  using Tokens = SharedTile<kKeys, kRowBytes / 2>;
  using Queries = PackedFragment<Element, kWidth>;
  using Weights = PackedFragment<Element, kKeys>;
  using Softmax = OnlineSoftmax<Element>;
  using Sharers = decode::Sharers<kSharers, kWidth, kKeys>;

  using Stage = Tokens[kIsLatent ? 1 : 2];  // the keys, and then the values

  // Memory runs fastest with about 128 KB on its way to each multiprocessor. Fewer warps leave less
  // to combine, so there are two blocks only where a byte takes more instructions.
  static constexpr int kStages = sizeof(Stage) >= 16 * 1024 ? 2 : 24 * 1024 / sizeof(Stage);
  static constexpr int kWarps = kWarpsValue;

  struct Shared {
    Stage stages[kWarps][kStages];
    decode::SplitKvStorage<kWarps, kSharers> storage;
    Sharers sharers;
  };

  // Widening leaves a lane four neighbours in every 16 columns, as if these were the fragment's.
  JAXFLASH_DEVICE static int column_of_pair(int pair) {
    return kWidens ? pair / 2 * 16 + 2 * lane_column() + pair % 2 * 2 : pair * 8 + lane_column();
  }

  // Gives what each row's dot products must be multiplied by, to undo a power of two that brings a
  // bfloat16 query into float16's range.
  JAXFLASH_DEVICE static float load_query(const Attention& attention, const Tile& tile,
                                          const decode::Row& row, int half, Queries& queries) {
    const uint16_t* const source =
        tile.at<uint16_t>(attention.query, row) + Sharers::first_column();
    const int width = row.keys.empty() ? 0 : attention.query.width - Sharers::first_column();
    uint32_t* const words = queries.registers + half;
    uint32_t exponents = 0;
#pragma unroll
    for (int pair = 0; pair < kWidth / 8; ++pair) {
      const int column = column_of_pair(pair);
      const uint32_t word =
          column < width ? *reinterpret_cast<const uint32_t*>(source + column) : 0;
      exponents = larger(exponents, larger(word << 16 & 0x7F800000u, word & 0x7F800000u));
      words[2 * pair] = word;
    }
    if (!kWidens || attention.dtype == DType::kFloat16) return 1;
    constexpr uint32_t kTop = 14 << 23;  // the exponent that the largest gets
    const uint32_t undo = clamped(__float_as_uint(quad_max(__uint_as_float(exponents))),
                                  kTop + (1 << 23), 0x7F000000u) -
                          kTop;
    const float factor = __uint_as_float(0x7F000000u - undo);
#pragma unroll
    for (int pair = 0; pair < kWidth / 8; ++pair) {
      const float2 x = unpack<__nv_bfloat16>(words[2 * pair]);
      words[2 * pair] = pack<__half>(x.x * factor, x.y * factor);
    }
    return __uint_as_float(undo);
  }

  // Lane `i` has the token of row `i`. What is absent arrives as zeros.
  JAXFLASH_DEVICE static void start_loading(const Attention& attention, const Stored* keys,
                                            const Stored* values, int own_token, Stage& stage) {
    constexpr int kPiece = 16 / sizeof(Stored);
    constexpr int kAcross = Tokens::kRowBytes / 16;
    constexpr int kDown = kWarpSize / kAcross;
    const int column = Sharers::first_column() + lane_index() % kAcross * kPiece;
#pragma unroll
    for (int down = 0; down < kKeys; down += kDown) {
      const int row = down + lane_index() / kAcross;
      const int token = __shfl_sync(kAllLanes, own_token, row);
      const auto copy = [&](Tokens& tile, const Stored* first, const TokenArray& array) {
        // In these forms each address takes one instruction.
        const uint32_t top =
            tile.address(down % 8 + lane_index() / kAcross, lane_index() % kAcross * 8);
        const uint32_t target = Tokens::moved(top, down / 8 * 8, 0);
        const auto stride = static_cast<uint32_t>(array.token_stride() * sizeof(Stored));
        const auto source = reinterpret_cast<const Stored*>(
            reinterpret_cast<const std::byte*>(first + column) +
            uint64_t{stride} * static_cast<uint32_t>(larger(token, 0)));
#pragma unroll
        for (int panel = 0; panel < Tokens::kPanels; ++panel) {
          const int offset = panel * kAcross * kPiece;
          start_streaming_copy(target + panel * Tokens::kPanelBytes, source + offset,
                               token >= 0 && offset < array.width - column);
        }
      };
      copy(stage[0], keys, attention.key);
      if constexpr (!kIsLatent) copy(stage[1], values, attention.value);
    }
  }

  JAXFLASH_DEVICE static void find_scores(Fragment<kKeys> (&scores)[1], const Queries (&queries)[1],
                                          const Tokens& keys) {
    const auto stored = right<Along::kWidth>(keys);
    if constexpr (kWidens) {
      uint32_t bytes[kKeys / kBlock][4];  // of two terms' worth
      multiply<Element, kWidth>(
          scores, left(queries), [&](int key, int term, uint32_t (&words)[4]) {
            if (term % 32 == 0) stored(key, term / 2, bytes[key / kBlock]);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              words[i] = widen_pair(bytes[key / kBlock][i / 2 * 2 + term / 16 % 2] >> i % 2 * 16);
            }
          });
    } else {
      multiply<Element, kWidth>(scores, left(queries), stored);
    }
  }

  JAXFLASH_DEVICE static void add_values(Fragment<kWidth> (&sums)[1], const Weights (&weights)[1],
                                         const Tokens& values) {
    const auto stored = right<Along::kRows>(values);
    if constexpr (kWidens) {
      uint32_t bytes[4];  // two keys by two columns each: the even column goes to the first 8
      add_product<Element, kKeys>(
          sums, left(weights), [&](int column, int key, uint32_t (&words)[4]) {
            if (column % 32 == 0) stored(column / 2, key, bytes);
#pragma unroll
            for (int i = 0; i < 4; ++i) {
              const uint32_t sorted = __byte_perm(bytes[column / 16 % 2 * 2 + i % 2], 0, 0x3120);
              words[i] = widen_pair(sorted >> i / 2 * 16);
            }
          });
    } else {
      add_product<Element, kKeys>(sums, left(weights), stored);
    }
  }

  using Splits = decode::Splits<kWidth, Stage[kStages]>;

  JAXFLASH_DEVICE static void leave_results(const Softmax& softmax, const Fragment<kWidth>& sums,
                                            const float (&rounded_sums)[2],
                                            decode::SplitResults<kWidth>& results) {
#pragma unroll
    for (int pair = 0; pair < kWidth / 8; ++pair) {
      const int slot = kWidens ? pair / 2 * 4 + pair % 2 : 2 * pair;
      const int next = slot + (kWidens ? 2 : 1);
      results.sums[pair][lane_index()] = {sums(0, slot), sums(0, next), sums(1, slot),
                                          sums(1, next)};
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      results.totals[half][lane_index()] = decode::totals_of(softmax, half);
      results.gains[half][lane_index()] = softmax.unrounding(half, rounded_sums[half]);
    }
  }

  JAXFLASH_DEVICE static void write(const ForwardCall& call, const Tile& tile, Splits& splits) {
    const decode::RowTotals<float> totals[] = {splits.merge_totals(0), splits.merge_totals(1)};
    const bool is_there[] = {row_in_warp(0) < tile.rows(), row_in_warp(1) < tile.rows()};
    const bool is_writer = splits.is_first() && Sharers::first_column() + lane_column() == 0;
    const auto each_pair = [&](auto store) {
      splits.each_pair([&](int pair, float4 sums) {
        const int column = Sharers::first_column() + column_of_pair(pair);
        if (is_there[0] && column < call.output.width) store(0, column, sums.x, sums.y);
        if (is_there[1] && column < call.output.width) store(1, column, sums.z, sums.w);
      });
    };
    if (tile.is_cut()) {
      const auto leave = [&](int half) {
        return tile.leave(row_in_warp(half), totals[half], is_writer && is_there[half]);
      };
      float* const targets[] = {leave(0), leave(1)};
      return each_pair([&](int half, int column, float x, float y) {
        *reinterpret_cast<float2*>(targets[half] + column) = {x, y};
      });
    }
    const auto row = [&](int half) -> auto& { return tile.row(row_in_warp(half)); };
    const auto finish = [&](int half) {
      return tile.finish(tile.end_of(row(half)), totals[half], is_writer && is_there[half]);
    };
    const float factors[] = {finish(0), tile.rows() > kWarpRows / 2 ? finish(1) : 0};
    const int64_t offsets[] = {tile.output_offset(row(0)), tile.output_offset(row(1))};
    const bool is_half =
        kWidens ? call.attention.dtype == DType::kFloat16 : std::is_same_v<Stored, __half>;
    auto* const remainders = kWidens ? nullptr : static_cast<int8_t*>(call.output_remainder.data);
    each_pair([&](int half, int column, float x, float y) {
      x *= factors[half], y *= factors[half];
      *reinterpret_cast<uint32_t*>(static_cast<uint16_t*>(call.output.data) + offsets[half] +
                                   column) =
          is_half ? pack<__half>(x, y) : pack<__nv_bfloat16>(x, y);
      if (!remainders) return;
      *reinterpret_cast<uint16_t*>(remainders + offsets[half] + column) =
          join_remainders<Element>(find_remainders<Element>(x, y), 0);
    });
  }

  JAXFLASH_DEVICE static void attend(const ForwardCall& call, const Tile& tile, Interval keys,
                                     Shared& shared) {
    auto& stages = shared.stages[warp_index()];
    const Attention& attention = call.attention;
    if (kHasMaskMod) tile.list_rows<true>();
    const decode::MaskSlices slices = tile.slice(keys);
    const auto entry_at = [&](int first) {
      return lane_index() < kKeys ? tile.entry_of(first, keys, slices) : -1;
    };
    const Stored* const first_key = tile.first_token<Stored>(attention.key);
    const Stored* const first_value = tile.first_token<Stored>(attention.value);
    // Gives a bit for each key that is present.
    const auto load = [&](int first, int entry, int stage) {
      const int token = tile.token_of(first + lane_index(), entry);
      const unsigned present = __ballot_sync(kAllLanes, token >= 0);
      const bool has_keys = kHasMaskMod ? present != 0 : first < keys.end;
      if (has_keys) start_loading(attention, first_key, first_value, token, stages[stage]);
      commit_copies();
      return present;
    };

    int entries[kStages];
    unsigned present[kStages];  // of the steps that are on their way, oldest first
#pragma unroll
    for (int i = 0; i < kStages; ++i) entries[i] = entry_at(keys.begin + i * kKeys);
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) present[i] = load(keys.begin + i * kKeys, entries[i], i);
    int next_entry = entries[kStages - 1];

    if (!kHasMaskMod) tile.list_rows<true>();
    const auto row = [&](int half) -> auto& { return tile.row(row_in_warp(half)); };
    Queries queries[1];
    const float scale = tile.scale();
    const float undo[] = {load_query(attention, tile, row(0), 0, queries[0]),
                          load_query(attention, tile, row(1), 1, queries[0])};
    Fragment<kWidth> sums[1];
    clear_bands(sums);
    float rounded_sums[2] = {};
    Softmax softmax;

    int stage = 0;
    const auto advance = [&] {
#pragma unroll
      for (int i = 0; i < kStages - 1; ++i) present[i] = present[i + 1];
      stage = stage == kStages - 1 ? 0 : stage + 1;
    };
    for (int first = keys.begin; first < keys.end; first += kKeys, advance()) {
      __syncwarp();  // Every lane has left the stage before.
      // Loads return in order, so the table's goes ahead of the copies.
      const int entry = next_entry;
      next_entry = entry_at(first + kStages * kKeys);
      present[kStages - 1] =
          load(first + (kStages - 1) * kKeys, entry, (stage == 0 ? kStages : stage) - 1);
      finish_copies_but<kStages - 1>();
      __syncwarp();  // Every lane's copies have arrived.
      if (kHasMaskMod && present[0] == 0) continue;

      Fragment<kKeys> scores[1];
      find_scores(scores, queries, stages[stage][0]);
      scores[0].each([&](float& x, int half, int) { x = (kWidens ? x * undo[half] : x) * scale; });
      shared.sharers.add_up(scores[0]);
      const int own_key = first + lane_column();
      const unsigned own_present = present[0] >> lane_column();
      const auto each_score = [&](auto visit) {
        scores[0].each([&](float& x, int half, int slot) {
          const int column = slot_column(slot);
          visit(x, decode::Pair{row(half), own_key + column, (own_present >> column & 1) != 0});
        });
      };
      if (__builtin_expect(present[0] != kAllKeys || !tile.is_plain({first, first + kKeys}, slices),
                           false)) {
        tile.make_logits<FastMath>(each_score);
      }
      Weights weights[1];
      softmax.weigh_step(scores[0], 1.0f, sums[0], rounded_sums, weights[0]);
      add_row_sums(weights[0], rounded_sums);
      if (attention.dropout.seeds) {
        weights[0].keep_only(
            [&](int half, int slot) { return tile.keeps(row(half), own_key + slot_column(slot)); });
      }
      add_values(sums, weights, stages[stage][kIsLatent ? 0 : 1]);
    }
    Splits splits(tile.parameters(), shared.stages);
    __syncwarp();  // Every lane has left the stages.
    leave_results(softmax, sums[0], rounded_sums, splits.own_results());
    splits.synchronize();
    write(call, tile, splits);
    __syncwarp();
    splits.synchronize();
  }
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kWarps* kWarpSize)
    splitkv_kernel(const __grid_constant__ decode::Parameters parameters,
                   const Dependency dependency) {
  if (!await_previous_kernel(dependency)) return;
  auto& shared = shared_storage<typename Kernel::Shared>();
  shared.storage.template each_share<float>(parameters, [&](const auto& tile, Interval keys) {
    Kernel::attend(parameters.call, tile, keys, shared);
  });
}

}  // namespace jaxflash::cuda::sm80
