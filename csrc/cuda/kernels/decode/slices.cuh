// What a mask function does to runs of keys, for a few rows. Decoding has no table of blocks.
#pragma once

#include "cuda/kernels/common/mod_ranges.cuh"
#include "cuda/kernels/decode/units.cuh"

namespace jaxflash::cuda::decode {

// The queries and heads of some of a sequence's rows.
class RowBounds {
 public:
  JAXFLASH_DEVICE RowBounds(const Parameters& parameters, int b, int key_head, Interval rows)
      : mask_(parameters.call.attention.mask), b_(b) {
    const int group = parameters.group;
    const int first = rows.begin / group;
    const int64_t position = first_position(parameters, b, parameters.plan.rows_of(mask_, b).count);
    position_ = static_cast<int32_t>(position + first);
    queries_ = (rows.end - 1) / group + 1 - first;
    heads_.begin = key_head * group + (queries_ == 1 ? rows.begin % group : 0);
    const int count = queries_ == 1 ? rows.end - rows.begin : group;
    heads_.end = heads_.begin + (parameters.plan.mod_blocks.heads > 1 ? count : 1);
  }

  // A `Coverage`, erring towards partial.
  template <class Machine = MaskBounds>
  JAXFLASH_DEVICE int coverage(Interval keys) const {
    if (keys.empty()) return kSomeHidden;
    int found = 0;
#pragma unroll 1
    for (int head = heads_.begin; head < heads_.end && found != (kSomeVisible | kSomeHidden);
         ++head) {
      found |= bound_mask<Machine>(mask_, {b_, head, position_, keys.begin}, queries_,
                                   keys.end - keys.begin);
    }
    return found;
  }

 private:
  const Mask& mask_;
  int b_;
  int32_t position_;  // of the first query
  int queries_;
  Interval heads_;  // only the first, if the function reads none
};

// A worker's keys in up to 32 slices, each a whole number of steps.
struct MaskSlices {
  static constexpr int kLeastShift = 5;

  int first_key;
  int shift;       // a slice has 2^shift keys
  unsigned full;   // a bit for each in which every row sees every key
  unsigned empty;  // likewise none

  // The whole warp calls this.
  JAXFLASH_DEVICE static MaskSlices of(const auto& rows, Interval keys) {
    const int shift =
        larger(32 - __clz(larger(keys.end - keys.begin - 1, 0) / kWarpSize), kLeastShift);
    const int first = keys.begin + (lane_index() << shift);
    const int coverage = rows.coverage({first, first + smaller(1 << shift, keys.end - first)});
    return {keys.begin, shift, __ballot_sync(kAllLanes, coverage == kSomeVisible),
            __ballot_sync(kAllLanes, coverage == kSomeHidden)};
  }

  // Past the worker's keys, these may give anything.
  JAXFLASH_DEVICE bool shows(int key) const { return full >> slice_of(key) & 1; }
  JAXFLASH_DEVICE bool hides(int key) const { return empty >> slice_of(key) & 1; }
  JAXFLASH_DEVICE int slice_of(int key) const {
    return (key - first_key) >> shift & (kWarpSize - 1);
  }
};

}  // namespace jaxflash::cuda::decode
