#include "cuda/launch/program_traits.h"

#include <algorithm>

namespace jaxflash::cuda {
namespace {

// Roughly, in a GPU's instructions.
int own_cost(const Program& program, const Instruction& instruction) {
  constexpr int kLibraryCall = 24;
  const Form form = instruction.form();
  if (form <= Form::kReal) return 0;
  if (instruction.opcode == Opcode::kDivide || instruction.opcode == Opcode::kRemainder) {
    const bool is_known = program[instruction.operand(1)].form() == Form::kConstant;
    return is_known && !is_float(instruction.type) ? 4 : kLibraryCall;
  }
  if (form == Form::kLoad || form == Form::kAccumulate) return 6;
  return form == Form::kFloatUnary || form == Form::kFloatBinary ? kLibraryCall : 1;
}

// For each instruction, which of the query and the key it depends on. The score depends on both.
constexpr int kByQuery = 1, kByKey = 2, kByPair = kByQuery | kByKey;

std::vector<int> find_dependence(const Program& program) {
  std::vector<int> found(program.size);
  for (int index = 0; index < program.size; ++index) {
    const Instruction& x = program[index];
    if (x.form() == Form::kReal) found[index] = kByPair;
    if (x.opcode == Opcode::kQuery) found[index] = kByQuery;
    if (x.opcode == Opcode::kKey) found[index] = kByKey;
    for (int place = 0; place < x.arity(); ++place) found[index] |= found[x.operand(place)];
  }
  return found;
}

}  // namespace

std::vector<bool> find_by_pair(const Program& program) {
  const std::vector<int> dependence = find_dependence(program);
  std::vector<bool> by_pair(program.size);
  for (int index = 0; index < program.size; ++index) {
    const Instruction& x = program[index];
    const bool has_index = x.form() == Form::kLoad || x.form() == Form::kAccumulate;
    by_pair[index] = has_index && dependence[x.operand(0)] == kByPair;
  }
  return by_pair;
}

// A thread's pairs come in two rows, which share the terms of each column.
int cost_of(const Program& program, const std::vector<bool>& known) {
  const std::vector<int> dependence = find_dependence(program);
  std::vector<bool> is_needed(program.size);
  int costs[kByPair + 1] = {};
  for (int index = program.size - 1; index >= 0; --index) {
    const Instruction& x = program[index];
    if (!is_needed[index] && x.form() != Form::kOutput && x.form() != Form::kAccumulate) continue;
    costs[dependence[index]] += known[index] ? 1 : own_cost(program, x);
    for (int place = known[index]; place < x.arity(); ++place) is_needed[x.operand(place)] = true;
  }
  return 1 + costs[kByPair] + larger(costs[kByQuery], costs[kByKey]) / 2;
}

std::vector<int> find_head_loads(const Program& program) {
  const std::vector<int> dependence = find_dependence(program);
  std::vector<int> numbers(program.size);
  for (int index = program.size - 1, count = 0; index >= 0 && count < kMostHeadLoads; --index) {
    const Instruction& x = program[index];
    if (x.form() == Form::kLoad && size_of(x.type) == 4 && dependence[index] == 0) {
      numbers[index] = ++count;
    }
  }
  return numbers;
}

ScoreUse find_score_use(const Program& program) {
  std::vector<bool> holds_score(program.size);  // plus terms that do not depend on it
  bool is_shifted = false;
  for (int index = 0; index < program.size; ++index) {
    const Instruction& x = program[index];
    int count = 0;
    for (int place = 0; place < x.arity(); ++place) count += holds_score[x.operand(place)];
    if (x.opcode == Opcode::kResult) {
      is_shifted = count == 1;
      continue;
    }
    const bool adds =
        x.opcode == Opcode::kAdd || (x.opcode == Opcode::kSubtract && holds_score[x.operand(0)]);
    if (count > int{adds}) return ScoreUse::kAny;
    holds_score[index] = count == 1 || x.opcode == Opcode::kScore;
  }
  return is_shifted ? ScoreUse::kAddsTerm : ScoreUse::kAny;
}

bool mark_added_product(std::vector<Instruction>& instructions) {
  const Program program{instructions.data(), static_cast<int>(instructions.size())};
  const auto result = std::ranges::find(instructions, Opcode::kResult, &Instruction::opcode);
  const Instruction& sum = program[result->operand(0)];
  if (sum.form() != Form::kBinary || sum.immediate() == 0) return false;
  Instruction& term = instructions[sum.operand(sum.immediate() == kScoreFirst)];
  if (term.opcode != Opcode::kMultiply) return false;
  const std::vector<int> dependence = find_dependence(program);
  for (const int place : {0, 1}) {
    if (dependence[term.operand(place)] & kByKey) continue;
    term.words[2] = (place == 0 ? kSlopeFirst : kSlopeSecond) |
                    (sum.opcode == Opcode::kSubtract ? kSubtracted : 0);
    return true;
  }
  return false;
}

}  // namespace jaxflash::cuda
