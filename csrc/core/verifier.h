// Checks a program, after which nothing that runs it needs to.
#pragma once

#include "core/program.h"

namespace jaxflash {

enum class Purpose { kMask, kScore, kScoreAndGradients };

struct Flaw {
  int index = 0;                 // of the instruction
  const char* reason = nullptr;  // null for none
};

class Verifier {
 public:
  JAXFLASH_INLINE Verifier(const Mods& mods, Purpose purpose, ScalarType real)
      : mods_(mods),
        program_(purpose == Purpose::kMask ? mods.mask : mods.score),
        purpose_(purpose),
        real_(real) {}

  JAXFLASH_INLINE Flaw run() {
    for (int index = 0; index < program_.size; ++index) {
      const Instruction& instruction = program_[index];
      const char* reason = check_words(instruction, index);
      if (!reason && !has_types(instruction)) reason = "has the wrong types";
      if (!reason && !take_place(instruction.opcode)) reason = "is out of place";
      if (reason) return {index, reason};
    }
    const bool is_whole = purpose_ == Purpose::kScoreAndGradients ? has_gradient_ : has_result_;
    return is_whole ? Flaw{} : Flaw{program_.size - 1, "is the last, but a result is missing"};
  }

 private:
  JAXFLASH_INLINE const char* check_words(const Instruction& instruction, int index) const {
    const Form form = instruction.form();
    if (form == Form::kUnknown) return "has an unknown opcode";
    if (instruction.type < ScalarType::kInt32 || instruction.type > ScalarType::kFloat64) {
      return "has an unknown type";
    }
    const bool has_array = form == Form::kLoad || form == Form::kAccumulate;
    for (int place = 0; place < 3; ++place) {
      const int64_t word = instruction.words[place];
      if (place < instruction.arity()) {
        if (word < 0 || word >= index) return "has an operand that does not come before it";
        const Form source = program_[instruction.operand(place)].form();
        if (source == Form::kOutput || source == Form::kAccumulate) {
          return "has an operand with no value";
        }
      } else if (place == 2 && has_array) {
        if (word < 0 || word >= mods_.capture_count) return "names an array that the call lacks";
      } else if (place == 2 && form == Form::kConstant) {
        if (size_of(instruction.type) == 4 && word != static_cast<int32_t>(word)) {
          return "has a constant of more than 32 bits";
        }
      } else if (word != 0) {
        return "has an unused word that is not zero";
      }
    }
    return nullptr;
  }

  JAXFLASH_INLINE bool has_types(const Instruction& instruction) const {
    constexpr ScalarType kInt32 = ScalarType::kInt32;
    const ScalarType type = instruction.type;
    const auto of = [&](int place) { return program_[instruction.operand(place)].type; };
    switch (instruction.form()) {
      case Form::kUnknown:
        return false;
      case Form::kConstant:
        return true;
      case Form::kIndex:
        return type == kInt32;
      case Form::kReal:
        return type == real_;
      case Form::kLoad:
        return of(0) == kInt32 && type == mods_.captures[instruction.immediate()].type;
      case Form::kOutput:
        return of(0) == type && type == (purpose_ == Purpose::kMask ? kInt32 : real_);
      case Form::kAccumulate:
        return of(0) == kInt32 && of(1) == type && type == real_;
      case Form::kSelect:
        return of(0) == kInt32 && of(1) == type && of(2) == type;
      case Form::kConvert:
        return instruction.opcode == Opcode::kConvert || size_of(of(0)) == size_of(type);
      case Form::kComparison:
        return of(0) == of(1) && type == kInt32;
      case Form::kUnary:
        return of(0) == type;
      case Form::kBinary:
        return of(0) == type && of(1) == type;
      case Form::kIntegerBinary:
        return of(0) == type && of(1) == type && !is_float(type);
      case Form::kFloatUnary:
        return of(0) == type && is_float(type);
      case Form::kFloatBinary:
        return of(0) == type && of(1) == type && is_float(type);
    }
    return false;
  }

  // The score comes before the result, and the cotangent after it. A program ends with its result,
  // or else with the score's gradient.
  JAXFLASH_INLINE bool take_place(Opcode opcode) {
    if (purpose_ == Purpose::kScoreAndGradients ? has_gradient_ : has_result_) return false;
    const auto once = [](bool& seen) {
      const bool is_first = !seen;
      seen = true;
      return is_first;
    };
    switch (opcode) {
      case Opcode::kScore:
        return purpose_ != Purpose::kMask && !has_result_ && once(has_score_);
      case Opcode::kResult:
        return once(has_result_);
      case Opcode::kCotangent:
        return has_result_ && once(has_cotangent_);
      case Opcode::kAccumulate:
        return has_result_;
      case Opcode::kScoreGradient:
        return has_result_ && once(has_gradient_);
      default:
        return true;
    }
  }

  const Mods& mods_;
  const Program program_;
  const Purpose purpose_;
  const ScalarType real_;
  bool has_score_ = false;
  bool has_result_ = false;
  bool has_cotangent_ = false;
  bool has_gradient_ = false;
};

}  // namespace jaxflash
