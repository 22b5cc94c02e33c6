#include "cpu/functions.h"

namespace jaxflash::cpu {

Functions::Functions(const Mods& mods, const Shape& shape, DType dtype, const Loops& loops)
    : has_mask(mods.mask.size), has_score(mods.score.size) {
  const int lanes = dtype == DType::kFloat64 ? loops.row_size / 2 : loops.row_size;
  for (const bool one_head : {false, true}) {
    if (has_mask) masks[one_head] = Schedule(mods, mods.mask, loops, lanes, one_head);
    if (has_score) scores[one_head] = Schedule(mods, mods.score, loops, lanes, one_head);
  }

  // Summing up an array takes a pass over it, which must be cheap beside the call.
  const double affordable = 1.0 * shape.rows() * shape.keys / 32;
  bool is_bounded[Mods::kMaxCaptures] = {};
  for (int index = 0; index < mods.mask.size; ++index) {
    if (mods.mask[index].opcode != Opcode::kLoad) continue;
    is_bounded[mods.mask[index].immediate()] |= masks[true].values[index].dependence >= kOnKey;
  }
  for (int index = 0; has_mask && index < mods.capture_count; ++index) {
    const Capture& capture = mods.captures[index];
    summaries.emplace_back(capture, is_bounded[index] && capture.size <= affordable);
  }
  first_summary = summaries.data();
}

}  // namespace jaxflash::cpu
