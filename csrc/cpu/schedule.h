// When each instruction of a program runs, and where its values lie.
//
// An instruction runs on many values at once, in rows of `Loops::row_size`. The pairs of a strip
// and a tile lie key by key, so a row holds one key's lanes, or in float64 two keys'.
#pragma once

#include <cstddef>
#include <vector>

#include "core/program.h"

namespace jaxflash::cpu {

struct Rows {
  const void* data;
  ptrdiff_t stride;  // in values: a row's size, or 0 if all rows are the same
};

// Its results overlap no operand. Only a load has a `capture`.
using Loop = void (*)(void* results, const Rows* operands, int rows, const Capture* capture);

// An instruction set's loops.
struct Loops {
  int row_size;
  Loop (*find)(const Mods&, const Program&, int index);  // for loads, and from `kSelect` on
};

// What a value depends on. The head is the strip's unless its lanes differ in that too.
enum Dependence : unsigned { kOnNeither = 0, kOnLane = 1, kOnKey = 2, kOnPair = 3 };

struct Schedule {
  struct Value {
    Dependence dependence;
    Loop loop = nullptr;
    bool is_hoisted = false;  // whether a later stage reads it
    size_t offset = 0;        // in bytes; for a term of the lanes, within a strip's `strip_bytes`
    size_t spread = 0;        // of a hoisted term of the keys, where it lies as pairs do
  };

  Schedule() = default;
  Schedule(const Mods& mods, Program program, const Loops& loops, int lanes, bool one_head);

  const Capture* captures = nullptr;
  Program program;
  int row_size = 0;
  int lanes = 0;  // of a strip
  std::vector<Value> values;

  // The instructions that run once for each strip, once for each tile, and for the pairs of both:
  // up to the result, and after it.
  std::vector<int> of_strip, of_tile, of_pairs, of_gradients;

  size_t score = 0;  // the offsets of the two inputs that a kernel writes
  size_t cotangent = 0;
  size_t strip_bytes = 0;
  size_t tile_bytes = 0;  // for all that is not a strip's
};

}  // namespace jaxflash::cpu
