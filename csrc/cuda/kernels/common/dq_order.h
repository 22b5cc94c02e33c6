// The order in which a head's tiles of keys add to the query accumulator.
#pragma once

namespace jaxflash::cuda {

struct DqOrder {
  // Whether each tile follows the one before it, so that the sums repeat bit for bit.
  bool is_total = false;
  // Whether the first tile stores its sums, and the others follow it. Nothing then clears the
  // accumulator, so that tile must see every query.
  bool first_stores = false;
  int* progress = nullptr;  // zeros [B, G, tiles of keys, kWriters], if there is an order

  static constexpr int kKeys = 128;   // in a tile
  static constexpr int kWriters = 2;  // of each tile's sums
};

}  // namespace jaxflash::cuda
