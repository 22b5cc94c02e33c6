// What generated source tells a kernel about a call's functions, so that pairs take less work.
#pragma once

namespace jaxflash::cuda {

// What is known of the queries' positions. Each member says more than the last.
enum class Positions {
  kAny,
  kSmall,    // They and the keys are from 0 to `kLargestSmall`.
  kUnmoved,  // They are the queries' indices.
};

inline constexpr int kLargestSmall = 1 << 23;  // Distances are then exact in float32.

// What a score function does to the score. Each member says more than the last.
enum class ScoreUse {
  kAny,
  kAddsTerm,     // that does not depend on it. No gradient does either.
  kAddsProduct,  // of a "slope", which is the same for all keys, and anything else
};

// The immediate of that product's Multiply.
enum AddedProduct { kSlopeFirst = 1, kSlopeSecond = 2, kSubtracted = 4 };

// How many of a score function's loads a kernel keeps, among those that depend on no token. The
// immediate of the nth, from 1, is `n * Mods::kMaxCaptures` plus its capture's number.
inline constexpr int kMostHeadLoads = 4;

// The immediate of an Add or a Subtract that takes the score itself. One FMA then applies the
// score's factor too.
enum ScoreOperand { kScoreFirst = 1, kScoreSecond };

// The immediate of a Convert that makes a float32 of the distance between small positions.
enum Distance { kQueryLessKey = 1, kKeyLessQuery, kAbsoluteDistance };

// The immediate of a Divide or a Remainder by 2^n of what is not negative, or of a Less than a
// multiple of 2^n: `n`, and whether the first operand is an index. Tiles are aligned, so a quotient
// or a comparison of one is often the same for all of a thread's pairs.
enum LowBits { kCountBits = 31, kOfQuery = 32, kOfKey = 64 };

}  // namespace jaxflash::cuda
