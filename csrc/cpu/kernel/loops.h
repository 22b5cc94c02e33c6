// The interpreter's loops: each operation of core/operations.h, over rows of values.
#pragma once

#include "core/operations.h"
#include "cpu/kernel/matrix.h"
#include "cpu/schedule.h"

namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET {

inline constexpr int kRowSize = kStrip<float>;

template <class T>
JAXFLASH_INLINE const T* row_of(Rows rows, int row) {
  return static_cast<const T*>(rows.data) + row * rows.stride;
}

// Writes `compute(row, i)` for each value of each row.
template <class Compute>
JAXFLASH_INLINE void for_rows(void* results, int rows, const Compute& compute) {
  auto* values = static_cast<decltype(compute(0, 0))*>(results);
  for (int row = 0; row < rows; ++row, values += kRowSize) {
    // Whole unrolling would come first, and then costs the compiler far more.
#pragma GCC unroll 4
#pragma GCC ivdep
    for (int i = 0; i < kRowSize; ++i) values[i] = compute(row, i);
  }
}

// The softmax's `exp` does not go up to where the result overflows.
template <class Real>
JAXFLASH_INLINE Vector<Real> any_exp(Vector<Real> x) {
  const Vector<Real> limit = broadcast<Real>(-kLowestExponent<Real>);
  const Vector<Real> lowered = x - Real(2) < limit ? x - Real(2) : limit;
  const Vector<Real> power = exp<Real>(x > limit ? lowered : x);
  return x > limit ? power * Real(7.38905609893065) : power;
}

template <Opcode kOpcode, class T>
void operation_loop(void* results, const Rows* operands, int rows, const Capture*) {
  const Rows a = operands[0], b = operands[arity_of(form_of(kOpcode)) - 1];
  if constexpr (kOpcode == Opcode::kExp || kOpcode == Opcode::kTanh) {
    for (int row = 0; row < rows; ++row) {
      for (int i = 0; i < kRowSize; i += kLanes<T>) {
        const Vector<T> x = load(row_of<T>(a, row) + i);
        store(static_cast<T*>(results) + row * kRowSize + i,
              kOpcode == Opcode::kExp ? any_exp<T>(x) : tanh<T>(x));
      }
    }
  } else {
    for_rows(results, rows, [=](int row, int i) {
      return apply<kOpcode>(row_of<T>(a, row)[i], row_of<T>(b, row)[i]);
    });
  }
}

template <class T>
void select_loop(void* results, const Rows* operands, int rows, const Capture*) {
  for_rows(results, rows, [c = operands[0], a = operands[1], b = operands[2]](int row, int i) {
    const T if_true = row_of<T>(a, row)[i], if_false = row_of<T>(b, row)[i];
    return row_of<int32_t>(c, row)[i] ? if_true : if_false;
  });
}

template <class To, class From>
void convert_loop(void* results, const Rows* operands, int rows, const Capture*) {
  for_rows(results, rows,
           [a = operands[0]](int row, int i) { return convert<To>(row_of<From>(a, row)[i]); });
}

template <class T>
void bitcast_loop(void* results, const Rows* operands, int rows, const Capture*) {
  for (int row = 0; row < rows; ++row) {
    std::memcpy(static_cast<T*>(results) + row * kRowSize, row_of<T>(operands[0], row),
                kRowSize * sizeof(T));
  }
}

template <class T, class Element = T>
void load_loop(void* results, const Rows* operands, int rows, const Capture* capture) {
  const Capture array = *capture;
  const Element* elements = static_cast<const Element*>(array.data);
  T* values = static_cast<T*>(results);
  for (int row = 0; row < rows; ++row, values += kRowSize) {
    const int32_t* given = row_of<int32_t>(operands[0], row);
    int32_t indices[kRowSize], differences = 0;
#pragma GCC unroll 4
    for (int i = 0; i < kRowSize; ++i) {
      indices[i] = array.clamp(given[i]);
      differences |= given[i] ^ given[0];
    }
    // Most rows of a table of clipped distances read one element.
    if (differences) {
      for (int i = 0; i < kRowSize; ++i) values[i] = elements[indices[i]];
    } else {
      fill(values, kRowSize, elements[indices[0]]);
    }
  }
}

template <Opcode kOpcode, class T>
constexpr Loop loop_of() {
  if constexpr (applies<T>(kOpcode)) return operation_loop<kOpcode, T>;
  return nullptr;
}

inline Loop find_loop(const Mods& mods, const Program& program, int index) {
  const Instruction& instruction = program[index];
  return with_type(instruction.type, [&]<class T>(T) -> Loop {
    if (instruction.opcode == Opcode::kLoad) {
      return mods.captures[instruction.immediate()].has_bytes ? load_loop<int32_t, uint8_t>
                                                              : load_loop<T>;
    }
    if (instruction.opcode == Opcode::kSelect) return select_loop<T>;
    if (instruction.opcode == Opcode::kBitcast) return bitcast_loop<T>;
    if (instruction.arity() == 0) return nullptr;
    return with_type(program[instruction.operand(0)].type, [&]<class From>(From) -> Loop {
      if (instruction.opcode == Opcode::kConvert) return convert_loop<T, From>;
#define JAXFLASH_OPCODE(name, form) loop_of<Opcode::k##name, From>(),
      static constexpr Loop kLoops[] = {JAXFLASH_OPCODES(JAXFLASH_OPCODE)};
#undef JAXFLASH_OPCODE
      return kLoops[static_cast<int>(instruction.opcode)];
    });
  });
}

}  // namespace jaxflash::cpu::JAXFLASH_INSTRUCTION_SET
