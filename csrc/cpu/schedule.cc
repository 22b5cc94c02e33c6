#include "cpu/schedule.h"

#include "cpu/cut.h"

namespace jaxflash::cpu {
namespace {

constexpr size_t kWidest = 8;  // bytes

Dependence own_dependence(const Instruction& instruction, bool one_head) {
  if (instruction.opcode == Opcode::kQuery) return kOnLane;
  if (instruction.opcode == Opcode::kHead) return one_head ? kOnNeither : kOnLane;
  if (instruction.opcode == Opcode::kKey) return kOnKey;
  const Form form = instruction.form();
  const bool is_pairs = form == Form::kReal || form == Form::kOutput || form == Form::kAccumulate;
  return is_pairs ? kOnPair : kOnNeither;
}

}  // namespace

Schedule::Schedule(const Mods& mods, Program program, const Loops& loops, int lanes, bool one_head)
    : captures(mods.captures),
      program(program),
      row_size(loops.row_size),
      lanes(lanes),
      values(program.size) {
  std::vector<int> last_use(program.size);
  for (int index = 0; index < program.size; ++index) {
    const Instruction& instruction = program[index];
    unsigned dependence = own_dependence(instruction, one_head);
    for (int i = 0; i < instruction.arity(); ++i) {
      dependence |= values[instruction.operand(i)].dependence;
    }
    values[index] = {static_cast<Dependence>(dependence), loops.find(mods, program, index)};
    for (int i = 0; i < instruction.arity(); ++i) {
      Value& operand = values[instruction.operand(i)];
      operand.is_hoisted |= dependence > kOnLane && dependence != operand.dependence;
      last_use[instruction.operand(i)] = index;
    }
  }

  const auto take = [](size_t& bytes, int count) {
    bytes += count * kWidest;
    return bytes - count * kWidest;
  };
  // A last row may be half used.
  const auto take_pairs = [&] { return take(tile_bytes, kTileKeys * lanes + row_size); };
  score = take_pairs();
  cotangent = take_pairs();

  // Pairs' values reuse the places of dead ones, so as to stay in the first cache.
  std::vector<size_t> unused;
  std::vector<int>* stage = &of_pairs;
  for (int index = 0; index < program.size; ++index) {
    const Instruction& instruction = program[index];
    Value& value = values[index];
    if (value.dependence <= kOnLane) {
      of_strip.push_back(index);
      value.offset = take(strip_bytes, row_size);
    } else if (value.dependence == kOnKey) {
      of_tile.push_back(index);
      value.offset = take(tile_bytes, kTileKeys);
      if (value.is_hoisted) value.spread = take_pairs();
    } else if (instruction.form() == Form::kReal) {
      value.offset = instruction.opcode == Opcode::kScore ? score : cotangent;
    } else {
      stage->push_back(index);
      if (instruction.opcode == Opcode::kResult) stage = &of_gradients;
      if (!value.loop) continue;
      if (unused.empty()) unused.push_back(take_pairs());
      value.offset = unused.back();
      unused.pop_back();
      for (int i = 0; i < instruction.arity(); ++i) {
        const int operand = instruction.operand(i);
        const Value& source = values[operand];
        if (last_use[operand] != index || source.dependence != kOnPair || !source.loop) continue;
        unused.push_back(source.offset);
        last_use[operand] = 0;
      }
    }
  }
}

}  // namespace jaxflash::cpu
