// The order in which a head's tiles of keys write to the query accumulator.
#pragma once

namespace jaxflash::cuda {

// The first tile may store its sums, and the others add theirs after it. Nothing then clears the
// accumulator, so that tile must see every query.
struct DqOrder {
  // How far it has come: zeros [B, G, kWriters]. Null if all tiles add, in any order.
  int* progress = nullptr;

  static constexpr int kWriters = 2;  // of each tile's sums
};

}  // namespace jaxflash::cuda
