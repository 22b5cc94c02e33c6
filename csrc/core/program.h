// A mask or score function, as a program of scalar operations. docs/native-interface.md gives its
// format, which exported programs hold: no number here may change.
#pragma once

#include "core/portable.h"
#include "core/tensor.h"

namespace jaxflash {

// A truth is an int32, which is false when zero.
enum class ScalarType : int64_t { kInt32, kInt64, kFloat32, kFloat64 };

JAXFLASH_INLINE constexpr bool is_float(ScalarType type) { return type >= ScalarType::kFloat32; }

JAXFLASH_INLINE constexpr int size_of(ScalarType type) {
  return type == ScalarType::kInt32 || type == ScalarType::kFloat32 ? 4 : 8;
}

JAXFLASH_INLINE constexpr ScalarType real_scalar(DType dtype) {
  return dtype == DType::kFloat64 ? ScalarType::kFloat64 : ScalarType::kFloat32;
}

// Calls `use` with a zero of the type.
template <class Use>
JAXFLASH_INLINE auto with_type(ScalarType type, const Use& use) {
  if (type == ScalarType::kInt32) return use(int32_t{});
  if (type == ScalarType::kInt64) return use(int64_t{});
  return type == ScalarType::kFloat32 ? use(float{}) : use(double{});
}

// A name, and a member of `Form`. core/operations.h has what those from `Convert` on compute.
// clang-format off
#define JAXFLASH_OPCODES(X)                                                                        \
  X(Constant, Constant) X(Batch, Index) X(Head, Index) X(Query, Index) X(Key, Index)               \
  X(Score, Real) X(Cotangent, Real) X(Load, Load)                                                  \
  X(Result, Output) X(ScoreGradient, Output) X(Accumulate, Accumulate)                             \
  X(Select, Select) X(Convert, Convert) X(Bitcast, Convert)                                        \
  X(Less, Comparison) X(LessEqual, Comparison) X(Equal, Comparison)                                \
  X(Add, Binary) X(Subtract, Binary) X(Multiply, Binary) X(Divide, Binary) X(Remainder, Binary)    \
  X(Minimum, Binary) X(Maximum, Binary) X(Abs, Unary)                                              \
  X(And, IntegerBinary) X(Or, IntegerBinary) X(Xor, IntegerBinary) X(ShiftLeft, IntegerBinary)     \
  X(ShiftRight, IntegerBinary) X(ShiftRightLogical, IntegerBinary)                                 \
  X(Floor, FloatUnary) X(Round, FloatUnary) X(Sqrt, FloatUnary) X(Exp, FloatUnary)                 \
  X(Expm1, FloatUnary) X(Log, FloatUnary) X(Log1p, FloatUnary) X(Tanh, FloatUnary)                 \
  X(Sin, FloatUnary) X(Cos, FloatUnary) X(Erf, FloatUnary) X(Erfc, FloatUnary)                     \
  X(Exp2, FloatUnary) X(Log2, FloatUnary) X(Pow, FloatBinary) X(Atan2, FloatBinary)
// clang-format on

enum class Opcode : int64_t {
#define JAXFLASH_OPCODE(name, form) k##name,
  JAXFLASH_OPCODES(JAXFLASH_OPCODE)
#undef JAXFLASH_OPCODE
};

// What an opcode takes and gives.
enum class Form {
  kUnknown,
  kConstant,
  kIndex,
  kReal,
  kLoad,
  kOutput,
  kAccumulate,
  kSelect,
  kConvert,
  kComparison,
  kUnary,
  kBinary,
  kIntegerBinary,
  kFloatUnary,
  kFloatBinary,
};

JAXFLASH_INLINE constexpr Form form_of(Opcode opcode) {
  switch (opcode) {
#define JAXFLASH_OPCODE(name, form) \
  case Opcode::k##name:             \
    return Form::k##form;
    JAXFLASH_OPCODES(JAXFLASH_OPCODE)
#undef JAXFLASH_OPCODE
  }
  return Form::kUnknown;
}

JAXFLASH_INLINE constexpr int arity_of(Form form) {
  if (form <= Form::kReal) return 0;
  if (form == Form::kSelect) return 3;
  const bool is_unary = form == Form::kLoad || form == Form::kOutput || form == Form::kConvert ||
                        form == Form::kUnary || form == Form::kFloatUnary;
  return is_unary ? 1 : 2;
}

// Its value is named by its place in the program.
struct Instruction {
  Opcode opcode;
  ScalarType type;
  // The places of its operands. The last word is instead a constant's bits, or an array's number.
  int64_t words[3];

  JAXFLASH_INLINE Form form() const { return form_of(opcode); }
  JAXFLASH_INLINE int arity() const { return arity_of(form()); }
  JAXFLASH_INLINE int operand(int index) const { return static_cast<int>(words[index]); }
  JAXFLASH_INLINE int64_t immediate() const { return words[2]; }
};

struct Program {
  static constexpr int kMaxSize = 4096;

  const Instruction* instructions = nullptr;
  int size = 0;  // 0 when the call has no such function

  JAXFLASH_INLINE const Instruction& operator[](int index) const { return instructions[index]; }
};

// An array that programs read.
struct Capture {
  const void* data = nullptr;
  int size = 0;  // at least 1
  ScalarType type = ScalarType::kInt32;
  bool has_bytes = false;    // which are read as int32, from 0 to 255
  void* gradient = nullptr;  // real, of the same size; null unless it is wanted

  JAXFLASH_INLINE int clamp(int32_t index) const { return clamped(index, 0, size - 1); }
};

// A call's functions. They stay out of `Attention`, which the built-in kernels take by value.
struct Mods {
  static constexpr int kMaxCaptures = 64;

  Program mask;
  Program score;
  Capture captures[kMaxCaptures];
  int capture_count = 0;
};

}  // namespace jaxflash
