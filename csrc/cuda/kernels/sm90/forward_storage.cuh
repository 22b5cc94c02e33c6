// What the warps of Hopper's forward kernel share: its parameters, its tiles and their pipelines.
#pragma once

#include "cuda/kernels/sm90/bias_stages.cuh"
#include "cuda/kernels/sm90/config.h"
#include "cuda/kernels/sm90/epilogue.cuh"
#include "cuda/kernels/sm90/polynomial_softcap.cuh"
#include "cuda/kernels/sm90/tile_scheduler.cuh"
#include "cuda/kernels/sm90/value_stages.cuh"
#include "cuda/kernels/tile/logits.cuh"

namespace jaxflash::cuda::sm90 {

struct ForwardParameters {
  TensorMap query;
  TensorMap key;
  TensorMap value;
  BiasSource bias;
  Destination output;
  ForwardCall call;
  Scalars scalars;
  PolynomialSoftcap polynomial_softcap;
  Plan plan;
  Schedule schedule;
};

template <class Config>
struct Forward {
  using Element = typename Config::Element;
  static constexpr bool kReadsArrays = Config::kReadsArrays;
  static constexpr bool kDrops = Config::kOptions & kPossibleOptions & kDropout;
  static constexpr int kGroups = Config::kTiling.groups;
  static constexpr int kStages = Config::kTiling.stages;
  static constexpr int kRows = kGroups * kGroupRows;
  static constexpr int kWarps = kGroups * kGroupWarps;
  static constexpr int kColumns = Config::kTiling.columns;
  static constexpr int kValueSize = Config::kHeadDims.value;
  static constexpr Side kSide = Side::kQueries;

  using QueryTile = SharedTile<kGroupRows, Config::kHeadDims.head>;
  using KeyTile = SharedTile<kColumns, Config::kHeadDims.head>;
  using Values = ValueStages<Element, kStages, kColumns, kValueSize, Config::kValuePanel>;
  using Bias = BiasStages<Element, kSide, kGroups, kColumns, 1>;
  using Steps = TileScheduler<kSide, kRows, kColumns, kDrops || kReadsArrays ? kWarpRows : 1,
                              kReadsArrays, true, kStages + 2 + Config::kDefersOutput>;
  static constexpr int kBytesTaken = kGroups * QueryTile::kBytes + kStages * KeyTile::kBytes +
                                     sizeof(Values) + (Config::kStagesBias ? sizeof(Bias) : 0);
  using Epilogue = EpilogueBufferIfRoom<WarpTile<kValueSize>::kBytes, kWarps, kBytesTaken>;

  struct Shared {
    QueryTile queries[kGroups];
    KeyTile keys[kStages];
    Values values;
    Epilogue epilogues[kWarps];
    Optional<Config::kStagesBias, Bias> bias;
    Steps steps;
    Pipeline<1> query_pipelines[kGroups];  // one use an item
    // One use a step, for its keys and the values of the step before. `pipeline` commits both.
    Pipeline<kStages> pipeline;
    Pipeline<kStages> key_pipeline;
    Pipeline<1> bias_pipelines[kGroups];  // one use a step
  };
  static_assert(sizeof(Shared) <= kSharedBytes);
};

}  // namespace jaxflash::cuda::sm90
