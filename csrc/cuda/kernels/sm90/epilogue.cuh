// A warp's own shared memory, from which the copy engine takes results while the warp goes on.
#pragma once

#include "cuda/kernels/sm90/shared_tile.cuh"

namespace jaxflash::cuda::sm90 {

template <int kBytes>
class alignas(1024) EpilogueBuffer {
 public:
  template <class Contents>
  JAXFLASH_DEVICE Contents& as() {
    static_assert(sizeof(Contents) <= kBytes);
    return *reinterpret_cast<Contents*>(bytes_);
  }

  // One lane runs `copy()`, which sees what the warp has written.
  template <class Copy>
  JAXFLASH_DEVICE static void post(Copy copy) {
    fence_proxy();
    __syncwarp();
    if (elected()) {
      copy();
      commit_stores();
    }
    __syncwarp();
  }

  // Waits until the engine has read all that was posted: before writing again, and before leaving.
  JAXFLASH_DEVICE static void drain() {
    await_sources();
    __syncwarp();
  }

 private:
  std::byte bytes_[kBytes];
};

// For kernels with no room for one.
struct NoEpilogueBuffer {
  JAXFLASH_DEVICE static void drain() {}
};

// What a kernel's tiles may take, leaving room for its tables and barriers.
inline constexpr int kTileBytes = 224 * 1024;

template <int kBytes, int kWarps, int kBytesTaken>
using EpilogueBufferIfRoom = std::conditional_t<kBytesTaken + kWarps * kBytes <= kTileBytes,
                                                EpilogueBuffer<kBytes>, NoEpilogueBuffer>;

template <int kWidth>
using WarpTile = SharedTile<kWarpRows, kWidth>;

// A result, with the map through which warps send their rows to it.
struct Destination {
  TensorMap map;
  TokenArray array;
  bool is_ragged;  // whether the sequences follow one another in one batch entry
};

// Writes a warp's rows, times a factor each, by way of its epilogue buffer.
template <class Element, class Epilogue, int kWidth>
JAXFLASH_DEVICE void send_rows(Epilogue& epilogue, const Fragment<kWidth>& fragment,
                               const float (&factors)[2], const Destination& destination,
                               const StoredRows& rows, int head, int first_row) {
  if constexpr (std::is_same_v<Epilogue, NoEpilogueBuffer>) {
    store_rows<Element>(fragment, factors, destination.array, rows, head, first_row);
  } else {
    Fragment<kWidth> scaled;
    scaled.each([&](float& x, int half, int slot) { x = fragment(half, slot) * factors[half]; });
    PackedFragment<Element, kWidth> packed;
    packed.assign(scaled);
    auto& tile = epilogue.template as<WarpTile<kWidth>>();
    tile.store(packed, 0);
    const SequenceOrigin origin = destination.is_ragged
                                      ? SequenceOrigin::of_run(rows.first, rows.count)
                                      : SequenceOrigin{0, rows.batch};
    epilogue.post([&] { tile.send(destination.map, {origin, head, first_row}); });
  }
}

}  // namespace jaxflash::cuda::sm90
