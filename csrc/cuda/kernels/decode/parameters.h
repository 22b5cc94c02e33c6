// Split-KV attention, for sequences with few queries, whose speed is that of reading their keys and
// values.
//
// A "worker" is one warp, or a few. It takes a tile of rows, which are the pairs of a query and a
// head that share one key head, against a run of keys. A "team" has a worker for each key head and
// each of a few tiles, so that it reads whole tokens together. An "item" is a sequence's tiles for
// one team.
//
// Each item's units of work are counted from the run-time lengths, and the teams take equal runs of
// units, wherever those begin and end. A last kernel combines the items that were cut.
#pragma once

#include <cmath>

#include "core/call.h"
#include "cuda/kernels/common/plan.cuh"

namespace jaxflash::cuda::decode {

inline constexpr int kMostTileRows = 16;

// Each block counts a dense batch of this size for itself, which saves a first kernel.
inline constexpr int kSmallBatch = 128;

// Of a row, over some of its keys.
template <class Real>
struct alignas(16) RowTotals {
  Real shift = -INFINITY;
  Real weights = 0;
  Real max_logit = -INFINITY;  // only if the call wants it
};

struct Parameters {
  ForwardCall call;
  Plan plan;
  int tile_rows;
  bool is_paged;
  bool has_options;  // any but a mask function that the score rule must apply in every step
  int group;         // of query heads that share a key head
  int team_tiles;    // of each key head
  int teams;
  int split_shift;  // a worker has 2^split_shift warps, which split its keys: see splits.cuh
  int unit_shift;   // a unit has 2^unit_shift keys
  int* unit_ends;   // [B]: the units of the sequences up to and with each; null if small
  // A worker has two slots: for an item that it continues, and for one that it only begins.
  void* partials;  // real [workers, 2, partial_rows, partial_width()]
  int partial_rows;

  JAXFLASH_INLINE int team_size() const { return call.attention.shape.key_heads * team_tiles; }
  JAXFLASH_INLINE int workers() const { return teams * team_size(); }
  JAXFLASH_INLINE int splits() const { return 1 << split_shift; }

  // A row's weighted sum, then its `RowTotals`.
  JAXFLASH_INLINE int partial_width() const {
    return round_up(call.attention.shape.value_size, 4) + 4;
  }
  JAXFLASH_INLINE int slot_size() const { return partial_rows * partial_width(); }
  template <class Real>
  JAXFLASH_INLINE Real* partial(int64_t slot, int row) const {
    return static_cast<Real*>(partials) + slot * slot_size() + row * partial_width();
  }
};

// What the first kernel works out for a paged call.
struct Sequences {
  const int32_t* given_starts = nullptr;  // PagedCall's
  int32_t* starts = nullptr;              // [B+1], if ragged
  int32_t* lengths = nullptr;             // [B], if ragged
  int32_t* offsets = nullptr;             // [B]
  int* counter = nullptr;                 // to be zeroed
  // For keys that lie end to end: PagedCall's two arrays, and the same kept within the keys.
  const int32_t* given_key_starts = nullptr;
  const int32_t* given_contexts = nullptr;
  int32_t* key_starts = nullptr;
  int32_t* contexts = nullptr;
};

}  // namespace jaxflash::cuda::decode
