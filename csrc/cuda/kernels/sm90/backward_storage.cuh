// What the warps of Hopper's backward kernel share: its parameters, its tiles and their pipelines.
#pragma once

#include "cuda/kernels/sm90/bias_stages.cuh"
#include "cuda/kernels/sm90/column_statistics.cuh"
#include "cuda/kernels/sm90/config.h"
#include "cuda/kernels/sm90/dq_exchange.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/tile/logits.cuh"

namespace jaxflash::cuda::sm90 {

struct BackwardParameters {
  TensorMap rows;
  TensorMap row_values;
  TensorMap columns;
  TensorMap column_values;
  BiasSource bias;
  Destination row_gradient;
  Destination value_gradient;
  BackwardCall call;
  Scalars scalars;
  Plan plan;
  Schedule schedule;
  const float* delta;
  DqOrder dq_order;
};

// The tokens of `kWhich` in a step of a block that owns `kSide`.
template <Side kSide, Side kWhich>
JAXFLASH_DEVICE TileSource backward_source(const Attention& attention, const TileCoord& coord) {
  return {SequenceOrigin::of(attention.mask.tokens<kWhich>(), coord.b),
          kWhich == Side::kKeys ? attention.shape.key_head_of(coord.head) : coord.head,
          kWhich == kSide ? coord.row : coord.column};
}

template <class Config>
struct Backward {
  using Element = typename Config::Element;
  static constexpr int kGroups = 2;
  static constexpr int kStages = Config::kTiling.stages;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kColumns = Config::kTiling.columns;
  static constexpr int kHeadSize = Config::kHeadDims.head;
  static constexpr int kValueSize = Config::kHeadDims.value;

  static constexpr Pass kPass = Config::kPass;
  static constexpr bool kOwnsKeys = kPass != Pass::kQueries;
  static constexpr Side kSide = kOwnsKeys ? Side::kKeys : Side::kQueries;
  static constexpr bool kRowGradient = kPass != Pass::kValues;
  static constexpr bool kValueGradient = kPass == Pass::kValues || kPass == Pass::kKeysAndValues;
  static constexpr bool kCanFuse = kPass == Pass::kKeysAndValues;

  using Exchange = DqExchange<Element, kCanFuse ? kColumns : kGroupRows, kHeadSize>;
  using RowTile =
      std::conditional_t<kCanFuse, typename Exchange::Keys, SharedTile<kRows, kHeadSize>>;
  using RowValueTile = SharedTile<kRows, kValueSize>;
  using ColumnTile = SharedTile<kColumns, kHeadSize>;
  using ColumnValueTile = SharedTile<kColumns, kValueSize>;
  using Bias =
      BiasStages<Element, kSide, kGroups, Config::kStagesBias ? kColumns : kGroupRows, kStages>;
  using Scores = Fragment<kColumns>;
  using PackedScores = PackedFragment<Element, kColumns>;

  // With two, the next item's keys arrive while this one's last product still reads the old ones.
  static constexpr bool kLacksRoom =
      Config::kPatchFollows || (Config::kStagesBias && kHeadSize > 96);
  static constexpr int kRowStages = kCanFuse && !kLacksRoom ? 2 : 1;
  static constexpr int kColumnBytes = ColumnTile::kBytes + ColumnValueTile::kBytes;
  static constexpr int kBytesTaken =
      kRowStages * RowTile::kBytes + (kRowGradient ? RowValueTile::kBytes : 0) +
      kStages * kColumnBytes + (kCanFuse ? sizeof(typename Exchange::Tiles) : 0) +
      (Config::kStagesBias ? sizeof(Bias) : 0);
  static constexpr int kResultWidth = kRowGradient ? kHeadSize : kValueSize;
  static constexpr int kEpilogueBytes =
      kCanFuse ? Exchange::kEpilogueBytes : WarpTile<kResultWidth>::kBytes;
  using Epilogue = EpilogueBufferIfRoom<kEpilogueBytes, kWarps, kBytesTaken>;
  using Steps =
      TileScheduler<kSide, kRows, kColumns, kWarpRows, Config::kReadsArrays, false, kStages + 2>;
  using Table =
      StatisticsTable<kColumns, Config::kFoldsOffsets, Config::kFoldsDeltas, Config::kPatchFollows>;

  struct Buffers {
    // Not last: memcheck takes a product to read twice as much of a table as it does.
    Optional<kOwnsKeys, Table> statistics[kStages];
    Steps steps;
    Optional<kCanFuse, Exchange> exchange;
    Pipeline<kRowStages> row_pipeline;  // one use an item
    Pipeline<1> row_value_pipeline;     // likewise
    Pipeline<kStages> column_pipeline;  // one use a step, with its flags, statistics and bias
    // The tiles in this order are 1% faster than with the last two first.
    RowTile rows[kRowStages];
    ColumnTile columns[kStages];
    ColumnValueTile column_values[kStages];
    Optional<kRowGradient, RowValueTile> row_values;
    Optional<kCanFuse, typename Exchange::Tiles> score_gradients;
    Epilogue epilogues[kWarps];
  };
  struct BuffersWithBias : Buffers {  // Some kernels have not a byte for an absent member.
    Bias bias;
  };
  using Shared = std::conditional_t<Config::kStagesBias, BuffersWithBias, Buffers>;
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace jaxflash::cuda::sm90
