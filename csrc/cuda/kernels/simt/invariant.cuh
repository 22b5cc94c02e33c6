// What the forward kernel needs with `kIsInvariant`: tiles that count from each row's origin, and
// keys that may lie in a cache.
#pragma once

#include "cuda/kernels/common/elements.cuh"
#include "cuda/kernels/simt/stage.cuh"
#include "cuda/kernels/simt/tile_iterator.cuh"

namespace jaxflash::cuda::simt {

// A `TileIterator` for each phase among a block's queries, one after another.
template <class Real>
class InvariantTiles {
 public:
  JAXFLASH_DEVICE InvariantTiles(const Mask& mask, const Plan& plan, int b, int first_row)
      : mask_(mask), plan_(plan), b_(b), rows_(Run(mask, plan, b, first_row).rows()) {}

  JAXFLASH_DEVICE Interval rows() const { return rows_; }

  JAXFLASH_DEVICE Visit first(int head) const { return first_after(head, -1); }
  JAXFLASH_DEVICE Visit after(int head, const Visit& visit) const {
    const int phase = visit.columns.begin % kColumns;
    const Visit next = run_of(phase).after(head, visit);
    return next.columns.empty() ? first_after(head, phase) : next;
  }

  JAXFLASH_DEVICE static bool takes_part(const RowSpan& span, const Visit& visit) {
    return (visit.columns.begin - span.origin) % kColumns == 0;
  }

 private:
  static constexpr int kColumns = Tile<Real>::kColumns;
  using Run = TileIterator<Real, Side::kQueries>;

  JAXFLASH_DEVICE Run run_of(int phase) const { return {mask_, plan_, b_, rows_.begin, phase}; }

  JAXFLASH_DEVICE Visit first_after(int head, int phase) const {
    while ((phase = next_phase<kColumns>(mask_, plan_, b_, rows_, phase + 1)) < kColumns) {
      const Visit visit = run_of(phase).first(head);
      if (!visit.columns.empty()) return visit;
    }
    return {};
  }

  const Mask& mask_;
  const Plan& plan_;
  int b_;
  Interval rows_;
};

// A `Slab` whose tokens lie anywhere, and may be FP8.
template <class Real, int kRunValue>
struct GatheredSlab {
  static constexpr int kRun = kRunValue;

  const void* data;
  bool is_fp8;
  int64_t offset;  // of the first feature, in a token
  int64_t stride;
  const int64_t* places;  // see `KeyPlaces`
  int tokens;
  int width;

  JAXFLASH_DEVICE GatheredSlab from(int token, int feature) const {
    return {data,           is_fp8,         offset + feature, stride,
            places + token, tokens - token, width - feature};
  }
};

// FP8 is widened at once.
template <class Real, int kRun>
JAXFLASH_DEVICE void start_run(Real* target, const GatheredSlab<Real, kRun>& slab, int token,
                               int feature) {
  const int64_t place = token < slab.tokens && feature < slab.width ? slab.places[token] : -1;
  const int64_t index = place * slab.stride + slab.offset + feature;
  if (!slab.is_fp8) {
    return start_copy<kRun * sizeof(Real)>(shared_address(target),
                                           static_cast<const Real*>(slab.data) + index, place >= 0);
  }
  using Bytes = Packet<Float8, kRun>;
  const Bytes bytes =
      place >= 0 ? *reinterpret_cast<const Bytes*>(static_cast<const Float8*>(slab.data) + index)
                 : Bytes{};
  Vector<Real, kRun> run;
#pragma unroll
  for (int e = 0; e < kRun; ++e) run.at[e] = to_real<Real>(bytes.elements[e]);
  *reinterpret_cast<Vector<Real, kRun>*>(target) = run;
}

// Which of the whole array's tokens holds each of a visit's keys, in shared memory. A key is absent
// if it has no page, or lies outside all that the rows see.
template <class Real>
class KeyPlaces {
 public:
  // The next product's first barrier publishes them. The last one's final step read none.
  JAXFLASH_DEVICE void find(const Mask& mask, const Plan& plan, int b, const Visit& visit) {
    const int column = threadIdx.x;
    if (column >= kColumns) return;
    const bool is_seen = visit.lead <= column && column < visit.count();
    places_[column] = is_seen ? plan.token_of(mask, b, visit.columns.begin + column) : -1;
  }

  JAXFLASH_DEVICE bool is_absent(int column) const { return places_[column] < 0; }

  // The first `width` features of each.
  template <int kRun>
  JAXFLASH_DEVICE GatheredSlab<Real, kRun> slab_of(const TokenArray& array, DType dtype, int head,
                                                   int width, const Visit& visit) const {
    return {array.data,
            dtype == DType::kFloat8,
            int64_t{head} * array.width,
            array.token_stride(),
            places_,
            visit.count(),
            width};
  }

 private:
  static constexpr int kColumns = Tile<Real>::kColumns;
  static_assert(kColumns <= kThreads);

  int64_t places_[kColumns];
};

}  // namespace jaxflash::cuda::simt
