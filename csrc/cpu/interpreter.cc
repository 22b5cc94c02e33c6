#include "cpu/interpreter.h"

#include <algorithm>

#include "core/operations.h"
#include "cpu/cut.h"

namespace jaxflash::cpu {
namespace {

template <class Bits>
void spread(void* pairs, const void* keys, int lanes) {
  for (int key = 0; key < kTileKeys; ++key) {
    Bits four[4];
    for (Bits& bits : four) std::memcpy(&bits, static_cast<const Bits*>(keys) + key, sizeof bits);
    for (int lane = 0; lane < lanes; lane += 4) {
      std::memcpy(static_cast<Bits*>(pairs) + key * lanes + lane, four, sizeof four);
    }
  }
}

}  // namespace

Interpreter::Interpreter(const Schedule& schedule, Scratch& scratch) : schedule_(schedule) {
  if (!schedule.program.size) return;
  const size_t strips = kBlockQueries / schedule.lanes;
  const size_t bytes = schedule.tile_bytes + strips * schedule.strip_bytes;
  tile_ = static_cast<std::byte*>(scratch.take(bytes));
  strips_ = tile_ + schedule.tile_bytes;
}

void* Interpreter::scores() const { return tile_ + schedule_.score; }
void* Interpreter::cotangents() const { return tile_ + schedule_.cotangent; }

const void* Interpreter::of_lanes(int s, int index) const {
  return strips_ + s * schedule_.strip_bytes + schedule_.values[index].offset;
}

const void* Interpreter::of_keys(int index) {
  compute_keys();
  return tile_ + schedule_.values[index].offset;
}

void Interpreter::run(int index, void* results, const Rows* operands, int rows) const {
  const Instruction& instruction = schedule_.program[index];
  const bool loads = instruction.opcode == Opcode::kLoad;
  schedule_.values[index].loop(results, operands, rows,
                               loads ? schedule_.captures + instruction.immediate() : nullptr);
}

void Interpreter::start_strip(int s, int b, const int32_t* heads, const int32_t* positions) {
  const int size = schedule_.row_size;
  for (const int index : schedule_.of_strip) {
    const Instruction& instruction = schedule_.program[index];
    void* results = const_cast<void*>(of_lanes(s, index));
    if (instruction.opcode == Opcode::kConstant) {
      with_type(instruction.type, [&]<class T>(T) {
        std::fill_n(static_cast<T*>(results), size, constant_of<T>(instruction));
      });
    } else if (instruction.opcode == Opcode::kBatch) {
      std::fill_n(static_cast<int32_t*>(results), size, b);
    } else if (instruction.form() == Form::kIndex) {
      for (int first = 0; first < size; first += schedule_.lanes) {
        std::copy_n(instruction.opcode == Opcode::kHead ? heads : positions, schedule_.lanes,
                    static_cast<int32_t*>(results) + first);
      }
    } else {
      Rows operands[3];
      for (int i = 0; i < instruction.arity(); ++i) {
        operands[i] = {of_lanes(s, instruction.operand(i)), 0};
      }
      run(index, results, operands, 1);
    }
  }
}

void Interpreter::start_tile(int first_key) {
  first_key_ = first_key;
  has_keys_ = has_spread_ = false;
}

void Interpreter::compute_keys() {
  if (has_keys_) return;
  has_keys_ = true;
  for (const int index : schedule_.of_tile) {
    const Instruction& instruction = schedule_.program[index];
    void* results = tile_ + schedule_.values[index].offset;
    if (instruction.opcode == Opcode::kKey) {
      for (int i = 0; i < kTileKeys; ++i) static_cast<int32_t*>(results)[i] = first_key_ + i;
      continue;
    }
    Rows operands[3];
    for (int i = 0; i < instruction.arity(); ++i) {
      const Schedule::Value& value = schedule_.values[instruction.operand(i)];
      operands[i] = value.dependence == kOnKey ? Rows{tile_ + value.offset, schedule_.row_size}
                                               : Rows{strips_ + value.offset, 0};
    }
    run(index, results, operands, kTileKeys / schedule_.row_size);
  }
}

void Interpreter::spread_keys() {
  if (has_spread_) return;
  has_spread_ = true;
  for (const int index : schedule_.of_tile) {
    const Schedule::Value& value = schedule_.values[index];
    if (!value.is_hoisted) continue;
    const auto run =
        size_of(schedule_.program[index].type) == 4 ? spread<int32_t> : spread<int64_t>;
    run(tile_ + value.spread, of_keys(index), schedule_.lanes);
  }
}

Rows Interpreter::run_pairs(const std::vector<int>& stage, int s, Interval keys, BlockSums* sums) {
  spread_keys();
  const int lanes = schedule_.lanes;
  const int count = keys.end - keys.begin;
  const int rows = ceil_div(count * lanes, schedule_.row_size);
  const auto pairs = [&](int index, ptrdiff_t stride) -> Rows {
    const Schedule::Value& value = schedule_.values[index];
    if (value.dependence == kOnPair) return {tile_ + value.offset, stride};
    if (value.dependence != kOnKey) return {of_lanes(s, index), 0};
    const int before = (keys.begin - first_key_) * lanes;
    return {tile_ + value.spread + before * size_of(schedule_.program[index].type), stride};
  };
  for (const int index : stage) {
    const Instruction& instruction = schedule_.program[index];
    if (schedule_.values[index].loop) {
      Rows operands[3];
      for (int i = 0, arity = instruction.arity(); i < arity; ++i) {
        operands[i] = pairs(instruction.operand(i), schedule_.row_size);
      }
      run(index, tile_ + schedule_.values[index].offset, operands, rows);
    } else if (instruction.opcode == Opcode::kAccumulate && sums) {
      sums->add(static_cast<int>(instruction.immediate()),
                {pairs(instruction.operand(0), lanes), pairs(instruction.operand(1), lanes),
                 cotangents(), count, lanes});
    }
  }
  return pairs(schedule_.program[stage.back()].operand(0), lanes);
}

Rows Interpreter::result(int s, Interval keys) {
  return run_pairs(schedule_.of_pairs, s, keys, nullptr);
}

Rows Interpreter::score_gradient(int s, Interval keys, BlockSums* sums) {
  return run_pairs(schedule_.of_gradients, s, keys, sums);
}

}  // namespace jaxflash::cpu
