// How a block that owns queries brings a step's keys or values.
#pragma once

#include "cuda/kernels/common/step.cuh"

namespace jaxflash::cuda::sm80 {

// It starts the copies, unless the step is the stop.
template <int kThreads>
class KeyLoader {
 public:
  JAXFLASH_DEVICE KeyLoader(const Attention& attention, const TileCoord& item)
      : head_(attention.shape.key_head_of(item.head)),
        length_(attention.mask.keys.length(item.b)) {}

  template <class Element, class Tile>
  JAXFLASH_DEVICE void from_cache(Tile& tile, const TokenArray& array, DType dtype,
                                  const Mask& mask, const Plan& plan, const Step& step) const {
    if (step.flags & Step::kStop) return;
    tile.template start_gathering<kThreads, Element>(array, dtype, head_, [&](int row) -> int64_t {
      const int key = step.coord.column + row;
      return key < length_ ? plan.token_of(mask, step.coord.b, key) : -1;
    });
  }

  template <class Tile>
  JAXFLASH_DEVICE void operator()(Tile& tile, const TokenArray& array, const Step& step) const {
    if (step.flags & Step::kStop) return;
    tile.template start_loading<kThreads>(array, length_, step.coord.b, head_, step.coord.column);
  }

 private:
  int head_;
  int length_;
};

}  // namespace jaxflash::cuda::sm80
