// Which Hopper kernels there are, and their tiles. docs/design.md gives the reasons.
#pragma once

#include "cuda/families.h"

namespace jaxflash::cuda::sm90 {

// What a kernel computes: the output, or the gradients of these operands.
enum class Pass { kForward, kKeysAndValues, kKeys, kValues, kQueries };

// Whether a warpgroup's registers hold the key's and the value's gradients at once.
constexpr bool can_pair(Widths widths) { return widths.head <= 128; }

struct Tiling {
  int groups;  // of consumer warps, with 64 rows each
  int columns;
  int stages;
};

constexpr Tiling tiling_of(Pass pass, Widths widths, bool general) {
  const int width = widths.head;
  switch (pass) {
    case Pass::kForward:
      if (width == 64) return {3, general ? 96 : 128, 2};
      return {2, width <= 192 ? 128 : 64, 2};
    case Pass::kKeysAndValues:
      return {2, width == 64 && !general ? 128 : 64, 2};
    case Pass::kQueries:
      return {2, width <= 128 && !general ? 128 : width <= 192 ? 64 : 48, 2};
    case Pass::kKeys:
      return {2, width == 192 ? 64 : 48, 2};
    default:
      return {2, general ? 64 : 80, 2};
  }
}

template <class ElementType, Widths kWidthsValue, bool kIsGeneral, Pass kPassValue>
struct Config {
  using Element = ElementType;
  static constexpr Widths kWidths = kWidthsValue;
  static constexpr bool kGeneral = kIsGeneral;
  static constexpr Pass kPass = kPassValue;
  static constexpr Tiling kTiling = tiling_of(kPass, kWidths, kGeneral);

  // Whether warpgroups start their products in turn.
  static constexpr bool kTurns = kPass == Pass::kForward || kWidths.head > 128;
  // Forward: whether there are registers to make weights while the previous ones are in use.
  static constexpr bool kOverlap = kTiling.groups == 2;
  // Forward: whether the products are short enough for a `Shortcut` to pay.
  static constexpr bool kShortcuts = kWidths.head <= 128;
  // Backward: how many slots of the queries' statistics there are registers to fetch early.
  static constexpr int kEarly = kGeneral ? 0 : 8;
};

}  // namespace jaxflash::cuda::sm90
