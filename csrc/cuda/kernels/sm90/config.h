// Which Hopper kernels there are, and their tiles. docs/design.md gives the reasons.
#pragma once

#include "core/score_rule.h"
#include "cuda/kernels/common/head_dims.h"
#include "cuda/kernels/common/mods.cuh"
#include "cuda/kernels/tile/panels.cuh"

namespace jaxflash::cuda::sm90 {

// What a kernel computes: the output, or the gradients of these operands.
enum class Pass { kForward, kKeysAndValues, kKeys, kValues, kQueries };

// Whether a warpgroup's registers hold the key's and the value's gradients at once.
constexpr bool can_pair(HeadDims dims, bool is_plain) {
  return dims.value <= 128 && dims.head <= (is_plain ? 192 : 128);
}

// With options, values of size 192 run on the next larger kernels.
constexpr bool has_kernel(Pass pass, HeadDims dims, bool is_plain) {
  if (dims.value == 192 && !is_plain) return false;
  if (pass == Pass::kForward || pass == Pass::kQueries) return true;
  return (pass == Pass::kKeysAndValues) == can_pair(dims, is_plain);
}

// The options that have kernels of their own, for calls with no other.
inline constexpr unsigned kOwnOptions =
    kSoftcap | kBias | kAlibi | kMaskArray | kDropout | kScoreMod;
inline constexpr unsigned kOwnInvariantOptions = kSoftcap | kAlibi | kScoreMod;

// Where there are such kernels. Longer products hide the general kernels' work.
constexpr bool has_own_kernels(Pass pass, HeadDims dims) {
  if (dims.head > 128) return false;
  return pass == Pass::kForward || pass == Pass::kKeysAndValues;
}

struct Tiling {
  int groups;  // of consumer warps, with 64 rows each
  int columns;
  int stages;
};

constexpr Tiling tiling_of(Pass pass, HeadDims dims, unsigned options) {
  const int width = dims.head;
  const bool general = options == kAnyOptions;
  // A plain kernel is among any set. The options left out lack the registers or the room.
  const auto is_among = [=](unsigned set) { return (options & ~set) == 0; };
  switch (pass) {
    case Pass::kForward:
      if (width == 64) return {3, is_among(kBias | kMaskArray) ? 128 : 96, 2};
      if (width == 96 && options == 0) return {3, 96, 2};
      if (dims.value == 192) return {2, 96, 2};
      return {2, width <= 192 ? 128 : 64, 2};
    case Pass::kKeysAndValues:
      if (width == 64 && is_among(kAlibi | kMaskArray | kDropout)) return {2, 128, 2};
      return {2, width == 192 ? 48 : 64, 2};
    case Pass::kQueries:
      return {2, width <= 128 && !general ? 128 : width <= 192 ? 64 : 48, 2};
    case Pass::kKeys:
      return {2, width == 192 ? 64 : 48, 2};
    default:
      return {2, general ? 64 : 80, 2};
  }
}

// An invariant call's tiles are as wide with options as without, so a mask array changes no bit.
constexpr Tiling invariant_tiling(HeadDims dims, unsigned options) {
  Tiling tiling = tiling_of(Pass::kForward, dims, 0);
  if (options != 0) tiling.groups = 2;
  return tiling;
}

// `kOptions` are none, one alone or any, as in ScoreRule.
template <class ElementType, HeadDims kHeadDimsValue, unsigned kOptionsValue, Pass kPassValue,
          bool kInvariantValue = false>
struct Config {
  using Element = ElementType;
  static constexpr HeadDims kHeadDims = kHeadDimsValue;
  static constexpr unsigned kOptions = kOptionsValue;
  static constexpr bool kGeneral = kOptions == kAnyOptions;
  static constexpr Pass kPass = kPassValue;
  static constexpr bool kInvariant = kInvariantValue;  // of a forward kernel
  static constexpr Tiling kTiling =
      kInvariant ? invariant_tiling(kHeadDims, kOptions) : tiling_of(kPass, kHeadDims, kOptions);

  // Whether warpgroups start their products in turn.
  static constexpr bool kPingPong = kPass == Pass::kForward || kHeadDims.head > 128;
  // Forward: how many slots' exponentials there are registers for, while the previous weights are
  // in use.
  static constexpr int kAhead = kTiling.groups == 3 || kGeneral ? 0
                                : kOptions == kSoftcap          ? 20
                                : kHeadDims.head == 256         ? 8
                                                                : 16;
  // Whether it may read a bias or a mask array, for which tiles must be aligned.
  static constexpr bool kReadsArrays = kOptions & (kBias | kMaskArray);
  // Whether shared memory has room for a bias. Its own kernel takes only those that can go there.
  static constexpr bool kStagesBias =
      kOptions == kBias || (kGeneral && !kInvariant && kHeadDims.head <= 96);
  // Forward: beside keys of 192, only a narrow panel of ones fits after the values.
  static constexpr int kValuePanel =
      kHeadDims.head == 192 && kHeadDims.value == 128 ? 32 : panel_width(kHeadDims.value);
  // Forward: whether the products are short enough that steps with no mask gain from a path of
  // their own.
  static constexpr bool kShortcuts = kHeadDims.head <= 128 && !kGeneral;
  // Forward: whether an item's output leaves under the next one's second dot products. With no room
  // for an epilogue buffer, that gains 2 or 3% on short calls. Narrower heads gain nothing.
  static constexpr bool kDefersOutput = kHeadDims.head >= 192 && !kGeneral;
  // Backward: whether the query's gradient must wait for the registers of the other two products.
  static constexpr bool kPatchFollows = kPass == Pass::kKeysAndValues && kHeadDims.head > 128;
  // Backward: which of the queries' statistics enter the products. See column_statistics.cuh.
  static constexpr bool kFoldsDeltas = kPass == Pass::kKeysAndValues && !(kOptions & kDropout);
  static constexpr bool kFoldsOffsets = kFoldsDeltas && kOptions != kSoftcap &&
                                        (kOptions != kScoreMod || kScoreUse != ScoreUse::kAny);
};

}  // namespace jaxflash::cuda::sm90
