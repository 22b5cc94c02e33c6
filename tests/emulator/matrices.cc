// The tensor cores' instructions. A warp computes its own 16 rows, at once and in float32.
//
// All registers hold 8 by 8 matrices alike: a lane has row `lane / 4`, and there the two columns
// from `2 * (lane % 4)`. With FP8, each of those columns is two terms of a product.
#include "machine.h"

namespace emulator {
namespace {

constexpr int kRows = 16;

// The factors of one product, which sums over 16 units of 16 bits.
template <int kTermsInUnit>
struct Factors {
  static constexpr int kDepth = 16 * kTermsInUnit;

  bool is_bfloat;
  float left[kRows][kDepth];
  float right[kDepth][8];

  float term(uint16_t bits, int index) const {
    return kTermsInUnit == 2 ? widen_e4m3(bits >> 8 * index) : widen(bits, is_bfloat);
  }
  void set_left(int row, int unit, uint16_t bits) {
    for (int i = 0; i < kTermsInUnit; ++i) left[row][unit * kTermsInUnit + i] = term(bits, i);
  }
  void set_right(int column, int unit, uint16_t bits) {
    for (int i = 0; i < kTermsInUnit; ++i) right[unit * kTermsInUnit + i][column] = term(bits, i);
  }
};

// Calls `take(row, column, element)` for a register of 16-bit elements.
template <class Take>
void each_element(Slot& slot, Take take) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 2; ++i) take(lane / 4, lane % 4 * 2 + i, uint16_t(slot[lane] >> 16 * i));
  }
}

// Lanes `8 * i` to `8 * i + 7` give the addresses of the rows of matrix `i`.
Action move_matrices(const Statement& s) {
  const bool loads = s.name() == "ldmatrix";
  return [&slots = s.operands[!loads].slots, &where = s.operands[loads], loads,
          transposes = s.has("trans")](Warp& warp) {
    uint16_t* rows[kLanes];
    for (size_t i = 0; i < 8 * slots.size(); ++i) {
      rows[i] = reinterpret_cast<uint16_t*>(warp.block->memory(warp.address(where, i), 16, 16));
    }
    for (size_t i = 0; i < slots.size(); ++i) {
      const auto at = [&](int row, int column) -> uint16_t& {
        return transposes ? rows[8 * i + column][row] : rows[8 * i + row][column];
      };
      if (!loads) {
        each_element(warp.slots[slots[i]],
                     [&](int row, int column, uint16_t x) { at(row, column) = x; });
        continue;
      }
      warp.set(slots[i], [&](int lane) {
        return at(lane / 4, lane % 4 * 2) | uint32_t{at(lane / 4, lane % 4 * 2 + 1)} << 16;
      });
    }
  };
}

Action transpose_matrix(const Statement& s) {
  return [&s](Warp& warp) {
    uint16_t elements[8][8];
    each_element(warp.slots[s.slot(1)],
                 [&](int row, int column, uint16_t x) { elements[column][row] = x; });
    warp.set(s.slot(0), [&](int lane) {
      const uint16_t* pair = elements[lane / 4] + lane % 4 * 2;
      return pair[0] | uint32_t{pair[1]} << 16;
    });
  };
}

void read_left(Warp& warp, const Operand& operand, auto& factors) {
  for (int i = 0; i < 4; ++i) {
    each_element(warp.slots[operand.slots[i]], [&](int row, int unit, uint16_t x) {
      factors.set_left(i % 2 * 8 + row, i / 2 * 8 + unit, x);
    });
  }
}

// Eight columns of `result = left @ right + addend`, each in four slots. The addend may be null.
void multiply(Warp& warp, const auto& factors, const int* addend, const int* result) {
  float sums[kRows][8] = {};
  for (int row = 0; row < kRows; ++row) {
    for (int term = 0; term < factors.kDepth; ++term) {
#pragma GCC unroll 1  // leaves the loop to the vectoriser
      for (int column = 0; column < 8; ++column)
        sums[row][column] += factors.left[row][term] * factors.right[term][column];
    }
  }
  for (int i = 0; i < 4; ++i) {
    warp.set(result[i], [&](int lane) {
      const float old = addend ? warp.get<float>(addend[i], lane) : 0;
      return sums[i / 2 * 8 + lane / 4][lane % 4 * 2 + i % 2] + old;
    });
  }
}

Action mma(const Statement& s) {
  if (!s.has("m16n8k16") || s.type() != "f32") return {};
  return [&s, is_bfloat = s.has("bf16")](Warp& warp) {
    Factors<1> factors{is_bfloat};
    read_left(warp, s.operands[1], factors);
    for (int i = 0; i < 2; ++i) {
      each_element(warp.slots[s.slot(2, i)], [&](int column, int unit, uint16_t x) {
        factors.set_right(column, 8 * i + unit, x);
      });
    }
    multiply(warp, factors, s.operands[3].slots.data(), s.operands[0].slots.data());
  };
}

// Calls `take(index, unit, bits)` for eight indices of a matrix in shared memory. One with no
// swizzle has rows of 16 bytes.
template <class Take>
void read_described(Warp& warp, uint64_t descriptor, bool is_transposed, int first, Take take) {
  const int swizzle = descriptor >> 62;
  require(swizzle != 0 || !is_transposed, "cannot emulate a transposed matrix with no swizzle");
  const auto field = [&](int bit) { return uint32_t(descriptor >> bit & 0x3FFF) * 16; };
  const uint32_t row_bytes = swizzle ? 256 >> swizzle : 16;
  for (int piece = 0; piece < 16; ++piece) {
    const int row = is_transposed ? piece : first + piece / 2;
    const int byte = is_transposed ? 2 * first : piece % 2 * 16;
    const uint32_t address = field(0) + row / 8 * field(32) + row % 8 * row_bytes +
                             byte / row_bytes * field(16) + byte % row_bytes;
    const auto* eight =
        reinterpret_cast<uint16_t*>(warp.block->memory(swizzled(address, row_bytes), 16, 16));
    for (int i = 0; i < 8; ++i) {
      is_transposed ? take(i, piece, eight[i]) : take(piece / 2, piece % 2 * 8 + i, eight[i]);
    }
  }
}

// Operands: the sums, the factors, whether to add, two signs, and which factors are transposed.
// FP8 factors never are, and neither is one in registers.
template <int kTermsInUnit>
Action product_of_group(const Statement& s) {
  return [&s, is_bfloat = s.has("bf16")](Warp& warp) {
    const auto value = [&](int operand) { return warp.slots[s.slot(operand)][0]; };
    const auto is_transposed = [&](int operand) { return kTermsInUnit == 1 && value(operand); };
    require(value(4) == 1 && value(5) == 1, "cannot emulate a negated factor");
    Factors<kTermsInUnit> factors{is_bfloat};
    const bool from_registers = s.operands[1].slots.size() > 1;
    if (from_registers) read_left(warp, s.operands[1], factors);
    for (int first = 0; !from_registers && first < kRows; first += 8) {
      read_described(
          warp, value(1), is_transposed(6), warp.index % 4 * kRows + first,
          [&](int row, int unit, uint16_t x) { factors.set_left(first + row, unit, x); });
    }
    const auto& sums = s.operands[0].slots;
    for (size_t i = 0; i < sums.size(); i += 4) {
      read_described(warp, value(2), is_transposed(s.operands.size() - 1), 2 * i,
                     [&](int column, int unit, uint16_t x) { factors.set_right(column, unit, x); });
      multiply(warp, factors, value(3) & 1 ? &sums[i] : nullptr, &sums[i]);
    }
  };
}

Action wgmma(const Statement& s) {
  if (!s.has("mma_async")) return [](Warp&) {};
  if (!s.has("f32") || s.has("e5m2")) return {};
  if (s.type() == "e4m3") return product_of_group<2>(s);
  return s.type().ends_with("f16") ? product_of_group<1>(s) : Action();
}

}  // namespace

Action matrix_instruction(const Statement& s) {
  if (s.name() == "ldmatrix" || s.name() == "stmatrix") return move_matrices(s);
  if (s.name() == "movmatrix") return transpose_matrix(s);
  return s.name() == "mma" ? mma(s) : s.name() == "wgmma" ? wgmma(s) : Action();
}

}  // namespace emulator
