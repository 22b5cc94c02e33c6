// Users' functions, applied to a fragment.
#pragma once

#include "cuda/kernels/common/mods.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda {

// The functions' arguments for a thread's elements.
template <Side kSide>
class FragmentIndices {
 public:
  JAXFLASH_DEVICE FragmentIndices(const Mask& mask, const TileCoord& coord) {
    const int row = coord.row + row_in_warp(0);
    const int column = coord.column + lane_column();
    first_ = {coord.b, coord.head, mask.position(coord.b, kOwnsQueries ? row : column),
              kOwnsQueries ? column : row};
  }

  JAXFLASH_DEVICE ModIndices<> at(int half, int slot) const {
    const int row = 8 * half;
    const int column = slot_column(slot);
    return {first_.b, first_.head, moved_position(first_.position, kOwnsQueries ? row : column),
            first_.key + (kOwnsQueries ? column : row)};
  }

 private:
  static constexpr bool kOwnsQueries = kSide == Side::kQueries;

  ModIndices<> first_;
};

// Sets each element of `values` to `update(value, other, half, slot)`, where `other` is that of
// `others`. A loop cannot index registers, so each pass takes the first four and moves the rest up.
// That costs nothing once it is unrolled.
template <int kColumns, class Update>
JAXFLASH_DEVICE void update_for_score_mod(Fragment<kColumns>& values, Fragment<kColumns> others,
                                          Update update) {
  constexpr int kRest = Fragment<kColumns>::kRegisters - 4;
#pragma unroll(kUnrollsScore ? kColumns / 8 : 1)
  for (int pass = 0; pass < kColumns / 8; ++pass) {
    float four[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      four[i] = update(values.registers[i], others.registers[i], i / 2, 2 * pass + i % 2);
#pragma unroll
    for (int i = 0; i < kRest; ++i) {
      values.registers[i] = values.registers[i + 4];
      others.registers[i] = others.registers[i + 4];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) values.registers[kRest + i] = four[i];
  }
}

template <Side kSide, int kColumns>
JAXFLASH_DEVICE void apply_score_mod(const Attention& attention, const TileCoord& coord,
                                     Fragment<kColumns>& scores) {
  const FragmentIndices<kSide> indices(attention.mask, coord);
  update_for_score_mod(scores, scores, [&](float x, float, int half, int slot) {
    return score_mod(attention.score, indices.at(half, slot), x);
  });
}

// Turns the logits' cotangents into those of the function's `scores`.
template <Side kSide, int kColumns>
JAXFLASH_DEVICE void differentiate_score_mod(const BackwardCall& call, const TileCoord& coord,
                                             const Fragment<kColumns>& scores,
                                             Fragment<kColumns>& cotangents) {
  const FragmentIndices<kSide> indices(call.attention.mask, coord);
  GradientRuns<float> sums{call.adds_to_captures};
  update_for_score_mod(cotangents, scores, [&](float cotangent, float x, int half, int slot) {
    return differentiate_score_mod(call.attention.score, indices.at(half, slot), x, cotangent,
                                   sums);
  });
  sums.finish();
}

}  // namespace jaxflash::cuda
