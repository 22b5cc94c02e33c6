#include "cpu/classifier.h"

#include "cpu/cut.h"

namespace jaxflash::cpu {
namespace {

template <class T, class Element = T>
Range<T> range_of(const void* data, int first, int last) {
  const Element* elements = static_cast<const Element*>(data);
  Element low = elements[first], high = low;
  int has_nan = 0;
  for (int index = first; index <= last; ++index) {
    low = smaller(low, elements[index]);
    high = larger(high, elements[index]);
    if constexpr (!std::is_integral_v<T>) has_nan |= elements[index] != elements[index];
  }
  return has_nan ? Range<T>::any() : Range<T>::between(low, high);
}

[[gnu::noinline]] Bounds bounds_of(ScalarType type, const void* data, int first, int last) {
  return with_type(type, [&]<class T>(T) -> Bounds { return range_of<T>(data, first, last); });
}

Bounds hull(ScalarType type, Bounds a, Bounds b) {
  return with_type(type, [&]<class T>(T) -> Bounds { return a.as<T>().hull(b.as<T>()); });
}

}  // namespace

Summary::Summary(const Capture& capture, bool is_deep) : capture_(capture) {
  for (int last = capture.size - 1; is_deep && last > kLongestScan; last >>= kShift) {
    std::vector<Bounds> cells((last >> kShift) + 1);
    for (int cell = 0; cell <= last >> kShift; ++cell) {
      const int first = cell << kShift;
      cells[cell] = scan(levels_.size(), first, smaller(first | ((1 << kShift) - 1), last));
    }
    levels_.push_back(std::move(cells));
  }
}

Bounds Summary::scan(size_t level, int first, int last) const {
  if (level == 0) {
    if (capture_.has_bytes) return range_of<int32_t, uint8_t>(capture_.data, first, last);
    return bounds_of(capture_.type, capture_.data, first, last);
  }
  const std::vector<Bounds>& cells = levels_[level - 1];
  Bounds found = cells[first];
  for (int cell = first; cell <= last; ++cell) found = hull(capture_.type, found, cells[cell]);
  return found;
}

Bounds Summary::of(Range<int32_t> indices) const {
  int first = capture_.clamp(indices.low), last = capture_.clamp(indices.high);
  for (size_t level = 0; level <= levels_.size(); ++level, first >>= kShift, last >>= kShift) {
    if (last - first <= kLongestScan) return scan(level, first, last);
  }
  return with_type(capture_.type, []<class T>(T) -> Bounds { return Range<T>::any(); });
}

Classifier::Classifier(const Schedule& schedule, const Summary* summaries, Interpreter& interpreter,
                       Scratch& scratch)
    : schedule_(schedule), summaries_(summaries), interpreter_(interpreter) {
  if (!schedule.program.size) return;
  const size_t count = (kBlockQueries / schedule.lanes + 1) * schedule.program.size;
  known_ = static_cast<Bounds*>(scratch.take(count * sizeof(Bounds)));
}

void Classifier::start_block(int strips) {
  strips_ = strips;
  for (const int index : schedule_.of_strip) {
    if (!schedule_.values[index].is_hoisted) continue;
    const ScalarType type = schedule_.program[index].type;
    Bounds& all = known(strips)[index];
    for (int s = 0; s < strips; ++s) {
      const Bounds own = bounds_of(type, interpreter_.of_lanes(s, index), 0, schedule_.lanes - 1);
      known(s)[index] = own;
      all = s == 0 ? own : hull(type, all, own);
    }
  }
}

[[gnu::noinline]] void Classifier::bound(int index, Bounds* known) const {
  const Instruction& instruction = schedule_.program[index];
  if (instruction.opcode == Opcode::kLoad) {
    const Range<int32_t> indices = known[instruction.operand(0)].as<int32_t>();
    known[index] = summaries_[instruction.immediate()].of(indices);
  } else {
    known[index] = jaxflash::bounds_of(schedule_.program, index, known);
  }
}

TileClass Classifier::of_pairs(Bounds* known) const {
  const std::vector<int>& stage = schedule_.of_pairs;
  for (size_t step = 0; step + 1 < stage.size(); ++step) bound(stage[step], known);
  const Range<int32_t> visible = known[schedule_.program[stage.back()].operand(0)].as<int32_t>();
  if (!visible.contains(0)) return TileClass::kFull;
  return visible.is_single() ? TileClass::kEmpty : TileClass::kUndecided;
}

// For the whole block, at a cost that does not grow with the keys.
TileClass Classifier::of_keys(Interval keys) const {
  for (const int index : schedule_.of_tile) {
    if (schedule_.program[index].opcode == Opcode::kKey) {
      known(strips_)[index] = Range<int32_t>{keys.begin, keys.end - 1};
    } else {
      bound(index, known(strips_));
    }
  }
  return of_pairs(known(strips_));
}

int Classifier::start_tile(int first, int end) {
  for (int64_t size = kTileKeys; first < end;) {
    const auto stop = static_cast<int>(smaller<int64_t>(first + size, end));
    of_block_ = of_keys({first, stop});
    if (of_block_ == TileClass::kEmpty) {
      first = stop;
      size *= 2;
    } else if (size > kTileKeys) {
      size /= 2;
    } else {
      break;
    }
  }
  if (first >= end) return first;
  interpreter_.start_tile(first);
  if (of_block_ == TileClass::kFull) return first;

  // The keys' own terms are cheap enough to compute, which bounds them exactly.
  const int last = smaller(kTileKeys, end - first) - 1;
  for (const int index : schedule_.of_tile) {
    if (!schedule_.values[index].is_hoisted) continue;
    const Bounds own =
        bounds_of(schedule_.program[index].type, interpreter_.of_keys(index), 0, last);
    for (int s = 0; s <= strips_; ++s) known(s)[index] = own;
  }
  of_block_ = of_pairs(known(strips_));
  return first;
}

TileClass Classifier::of_strip(int s) const {
  return of_block_ == TileClass::kUndecided && strips_ > 1 ? of_pairs(known(s)) : of_block_;
}

}  // namespace jaxflash::cpu
