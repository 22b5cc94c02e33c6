// Users' functions, applied to a fragment.
#pragma once

#include "cuda/kernels/common/mod_ranges.cuh"
#include "cuda/kernels/tile/fragment.cuh"

namespace jaxflash::cuda {

// Under a mask function, tiles start at a multiple of this. Most of its `//` and `%` by powers of
// two then have one value in the whole tile.
JAXFLASH_INLINE constexpr int mask_alignment(int columns) {
  return kIsInvariant ? 1 : columns & -columns;
}

template <int kPower>
inline constexpr int kExponent = 1 + kExponent<kPower / 2>;
template <>
inline constexpr int kExponent<1> = 0;

// The functions' arguments for a thread's elements. The column is a multiple of `kAlignment`.
template <Side kSide, int kAlignment = 1>
class FragmentIndices {
 public:
  JAXFLASH_DEVICE FragmentIndices(const Mask& mask, const TileCoord& coord) {
    const IndexBase rows{coord.row, kExponent<kWarpRows>};
    const IndexBase columns{coord.column, kExponent<kAlignment>};
    const int row = rows.value + row_in_warp(0);
    const int column = columns.value + lane_column();
    first_ = {coord.b, coord.head, kOwnsQueries ? row : column, kOwnsQueries ? column : row};
    if constexpr (kPositions != Positions::kUnmoved)
      first_.position = mask.position(coord.b, first_.position);
    if (kPositions == Positions::kUnmoved && (kOwnsQueries || kAlignment > 1))
      first_.position_base = kOwnsQueries ? rows : columns;
    if (!kOwnsQueries || kAlignment > 1) first_.key_base = kOwnsQueries ? columns : rows;
  }

  JAXFLASH_DEVICE FragmentIndices(const Mask& mask, const TileCoord& coord, const HeadLoads& loads)
      : FragmentIndices(mask, coord) {
    first_.loads = loads;
    first_.knows_loads = true;
  }

  JAXFLASH_DEVICE ModIndices<> at(int half, int slot) const {
    const int row = 8 * half;
    const int column = slot_column(slot);
    return {first_.b,
            first_.head,
            moved_position(first_.position, kOwnsQueries ? row : column),
            first_.key + (kOwnsQueries ? column : row),
            {true, first_.position - first_.key, kOwnsQueries ? row - column : column - row},
            first_.position_base,
            first_.key_base,
            first_.loads,
            first_.knows_loads};
  }

 private:
  static constexpr bool kOwnsQueries = kSide == Side::kQueries;

  ModIndices<> first_;
};

// Sets each element of `values` to `update(value, other, half, slot)`, where `other` is that of
// `others`. A loop cannot index registers, so each pass takes the first few and moves the rest up.
// That costs nothing once it is unrolled.
template <int kCost, int kColumns, class Update>
JAXFLASH_DEVICE void update_each(Fragment<kColumns>& values, Fragment<kColumns> others,
                                 Update update) {
  constexpr int kCount = Fragment<kColumns>::kRegisters;
  constexpr int kTaken = kCost <= kLongestRepeated ? 4 : 1;
#pragma unroll(kCost <= kLongestUnrolled ? kCount : 1)
  for (int first = 0; first < kCount; first += kTaken) {
    float updated[kTaken];
#pragma unroll
    for (int i = 0; i < kTaken; ++i) {
      const int index = first + i;
      updated[i] = update(values.registers[i], others.registers[i], index / 2 % 2,
                          index / 4 * 2 + index % 2);
    }
#pragma unroll
    for (int i = 0; i < kCount - kTaken; ++i) {
      values.registers[i] = values.registers[i + kTaken];
      others.registers[i] = others.registers[i + kTaken];
    }
#pragma unroll
    for (int i = 0; i < kTaken; ++i) values.registers[kCount - kTaken + i] = updated[i];
  }
}

// Likewise with `update(value, other, indices, run)`, for a score function. A table of clipped
// distances has one index in most tiles, which then need none of the arithmetic that leads to it.
template <Side kSide, class Bounder = RangeMachine<1>, int kColumns, class Update>
JAXFLASH_DEVICE void update_pairs(const Attention& attention, const TileCoord& coord,
                                  const HeadLoads& loads, Fragment<kColumns>& values,
                                  const Fragment<kColumns>& others, Update update) {
  const FragmentIndices<kSide> indices(attention.mask, coord, loads);
  const auto with = [&](auto run) {
    return [&, run](float value, float other, int half, int slot) {
      return update(value, other, indices.at(half, slot), run);
    };
  };
  if constexpr (JAXFLASH_UNIFORM_COST > 0) {
    constexpr bool kOwnsQueries = kSide == Side::kQueries;
    const ModIndices<> corner{
        coord.b,
        coord.head,
        attention.mask.position(coord.b, kOwnsQueries ? coord.row : coord.column),
        kOwnsQueries ? coord.column : coord.row,
        {},
        {},
        {},
        loads,
        true};
    Bounder machine{attention.score.mod, ranges_of(corner, kOwnsQueries ? kWarpRows : kColumns,
                                                   kOwnsQueries ? kColumns : kWarpRows)};
    run_score_program(machine);
    if (__all_sync(kAllLanes, machine.is_uniform))
      return update_each<JAXFLASH_UNIFORM_COST>(values, others, with(UniformTile{corner}));
  }
  update_each<JAXFLASH_SCORE_COST>(values, others, with(AnyTile{}));
}

template <Side kSide, int kColumns>
JAXFLASH_DEVICE void apply_score_mod(const Attention& attention, const TileCoord& coord,
                                     const HeadLoads& loads, float factor,
                                     Fragment<kColumns>& scores) {
  update_pairs<kSide>(attention, coord, loads, scores, scores,
                      [&](float x, float, auto indices, auto run) {
                        return score_mod(attention.score, indices, x, factor, run);
                      });
}

// Whether `product_exponents` serves, and saves work.
inline constexpr bool kHasProductExponents = kScoreUse == ScoreUse::kAddsProduct &&
                                             JAXFLASH_SCORE_COST <= kLongestUnrolled &&
                                             JAXFLASH_UNIFORM_COST == 0;

// For `OnlineSoftmax::try_weights`. The slope takes the factor log2(e), so a pair costs two FMAs.
template <int kColumns>
JAXFLASH_DEVICE auto product_exponents(const Attention& attention, const TileCoord& coord,
                                       const HeadLoads& loads, float factor,
                                       const Fragment<kColumns>& scores) {
  const FragmentIndices<Side::kQueries> indices(attention.mask, coord, loads);
  return [&attention, &scores, indices, factor](int half, int slot, float offset) {
    PairMachine<decltype(scores(0, 0))> machine{attention.score.mod, indices.at(half, slot)};
    run_score_program(machine);
    return fmaf(scores(half, slot), factor * kLog2E,
                fmaf(machine.slope * kLog2E, machine.multiplicand, offset));
  };
}

// Turns the logits' cotangents into those of the function's `scores`.
template <Side kSide, int kColumns>
JAXFLASH_DEVICE void differentiate_score_mod(const BackwardCall& call, const TileCoord& coord,
                                             const HeadLoads& loads,
                                             const Fragment<kColumns>& scores,
                                             Fragment<kColumns>& cotangents) {
  GradientRuns<float> sums{call.adds_to_captures};
  update_pairs<kSide>(call.attention, coord, loads, cotangents, scores,
                      [&](float cotangent, float x, auto indices, auto run) {
                        return differentiate_score_mod(call.attention.score, indices, x, cotangent,
                                                       sums, run);
                      });
  sums.finish();
}

}  // namespace jaxflash::cuda
