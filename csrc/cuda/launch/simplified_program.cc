#include "cuda/launch/simplified_program.h"

#include <bit>

#include "core/bounds.h"

namespace jaxflash::cuda {
namespace {

using Ints = Range<int32_t>;

class Simplifier {
 public:
  explicit Simplifier(Positions positions) : positions_(positions) {}

  void add(Instruction x) {
    for (int place = 0; place < x.arity(); ++place) x.words[place] = names_[x.operand(place)];
    const Ints range = is_idle_correction(x) ? Ints{0, 0} : range_of(x);
    names_.push_back(name_of(x));
    if (x.type == ScalarType::kInt32 && x.form() != Form::kOutput && range.is_single()) {
      x = {Opcode::kConstant, x.type, {0, 0, range.low}};
    } else if (x.form() >= Form::kConvert) {
      x.words[2] = shortcut_for(x);
    }
    instructions_.push_back(x);
    ranges_.push_back(range);
  }

  const std::vector<Instruction>& instructions() const { return instructions_; }

 private:
  const Instruction& operand(const Instruction& x, int place) const {
    return instructions_[x.operand(place)];
  }
  Ints range_at(const Instruction& x, int place) const { return ranges_[x.operand(place)]; }

  bool takes_ints(const Instruction& x) const {
    return operand(x, x.arity() - 1).type == ScalarType::kInt32;
  }

  // Says nothing of a value that is no int32.
  Ints range_of(const Instruction& x) const {
    if (x.type != ScalarType::kInt32) return Ints::any();
    if (x.opcode == Opcode::kConstant) {
      const auto value = constant_of<int32_t>(x);
      return {value, value};
    }
    if (x.opcode == Opcode::kKey || (x.opcode == Opcode::kQuery && positions_ != Positions::kAny)) {
      return {0, positions_ == Positions::kAny ? kMaxAxis : kLargestSmall};
    }
    if (x.form() == Form::kSelect) {
      return bounds::selected(range_at(x, 0), range_at(x, 1), range_at(x, 2));
    }
    if (x.form() < Form::kComparison) return Ints::any();
    const Ints a = range_at(x, 0), b = range_at(x, x.arity() - 1);
    if (x.form() != Form::kComparison) return bounds::computed(x, a, b);
    return takes_ints(x) ? bounds::compared(x.opcode, a, b) : Ints{0, 1};
  }

  // Floor division corrects a quotient if the signs differ and there is a remainder. A dividend of
  // zero has only the first, and a positive one only the second, which intervals show only apart.
  bool is_idle_correction(const Instruction& x) {
    if (x.opcode != Opcode::kAnd || x.type != ScalarType::kInt32) return false;
    const Instruction* source = &operand(x, 1);
    for (const Opcode step : {Opcode::kXor, Opcode::kEqual}) {
      if (source->opcode != step) return false;
      source = &operand(*source, 0);
    }
    if (source->opcode != Opcode::kRemainder) return false;
    const int dividend = source->operand(0);
    const std::vector<Ints> known = ranges_;
    if (known[dividend].low != 0) return false;
    const auto is_false_within = [&](Ints part) {
      ranges_[dividend] = part;
      for (size_t i = dividend + 1; i < ranges_.size(); ++i)
        ranges_[i] = range_of(instructions_[i]);
      const Ints found = range_of(x);
      return found.low == 0 && found.high == 0;
    };
    const bool is_idle =
        is_false_within({0, 0}) && is_false_within({1, larger(known[dividend].high, 1)});
    ranges_ = known;
    return is_idle;
  }

  // The place of the first instruction that is known to have the same value.
  int name_of(const Instruction& x) const {
    if (x.form() == Form::kSelect && range_at(x, 0).is_single()) {
      return x.operand(range_at(x, 0).low ? 1 : 2);
    }
    if (x.opcode == Opcode::kDivide && power_in(x) == 0) return x.operand(0);
    return static_cast<int>(instructions_.size());
  }

  // The exponent of a second operand that is an int32 power of two, or else -1.
  int power_in(const Instruction& x) const {
    const Ints b = range_at(x, 1);
    const bool is_power = b.is_single() && b.low > 0 && std::has_single_bit(unsigned(b.low));
    return is_power ? std::countr_zero(unsigned(b.low)) : -1;
  }

  int shortcut_for(const Instruction& x) const {
    switch (x.opcode) {
      case Opcode::kAdd:
      case Opcode::kSubtract:
        if (operand(x, 0).opcode == Opcode::kScore) return kScoreFirst;
        return operand(x, 1).opcode == Opcode::kScore ? kScoreSecond : 0;
      case Opcode::kConvert:
        return x.type == ScalarType::kFloat32 ? distance_in(operand(x, 0)) : 0;
      case Opcode::kDivide:
      case Opcode::kRemainder:
        return power_in(x) > 0 && range_at(x, 0).low >= 0 ? low_bits(x, power_in(x)) : 0;
      case Opcode::kLess:
        return range_at(x, 1).is_single() && range_at(x, 1).low != 0
                   ? low_bits(x, std::countr_zero(unsigned(range_at(x, 1).low)))
                   : 0;
      default:
        return 0;
    }
  }

  int low_bits(const Instruction& x, int count) const {
    const Opcode first = operand(x, 0).opcode;
    return count | (first == Opcode::kQuery ? kOfQuery : first == Opcode::kKey ? kOfKey : 0);
  }

  int distance_in(const Instruction& x) const {
    if (positions_ == Positions::kAny) return 0;
    if (x.opcode == Opcode::kAbs) return distance_in(operand(x, 0)) ? kAbsoluteDistance : 0;
    if (x.opcode != Opcode::kSubtract) return 0;
    const Opcode first = operand(x, 0).opcode, second = operand(x, 1).opcode;
    if (first == Opcode::kQuery && second == Opcode::kKey) return kQueryLessKey;
    return first == Opcode::kKey && second == Opcode::kQuery ? kKeyLessQuery : 0;
  }

  const Positions positions_;
  std::vector<Instruction> instructions_;
  std::vector<Ints> ranges_;
  std::vector<int> names_;
};

}  // namespace

std::vector<Instruction> simplified(const Program& program, Positions positions) {
  Simplifier simplifier(positions);
  for (int index = 0; index < program.size; ++index) simplifier.add(program[index]);
  return simplifier.instructions();
}

}  // namespace jaxflash::cuda
