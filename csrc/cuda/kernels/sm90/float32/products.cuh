// A warpgroup's float32 products, each made of six in bfloat16.
#pragma once

#include "cuda/kernels/sm90/float32/factor.cuh"
#include "cuda/kernels/sm90/float32/pieces.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace jaxflash::cuda::sm90::float32 {

// A warpgroup's own tokens, for the length of an item. The first `kHeld` ranks stay in registers,
// which spares shared memory's bandwidth.
template <Side kSide, int kWidth, int kHeld>
class OwnTokens {
 public:
  using Storage = SharedTile<kGroupRows, kWidth>[larger(kRanks - kHeld, 1)];

  // The whole warpgroup calls this, each warp with its own rows.
  JAXFLASH_DEVICE OwnTokens(const Fragment<kWidth>& rows, Storage& storage, int warp)
      : storage_(storage) {
    const FragmentPieces<kWidth> pieces(rows);
#pragma unroll
    for (int rank = 0; rank < kHeld; ++rank) {
      held_[rank] = pieces.ranks[rank];
      pin(held_[rank]);
    }
    if constexpr (kHeld < kRanks) {
      synchronize_group(warp / kGroupWarps);  // The previous item's products have ended.
#pragma unroll
      for (int rank = kHeld; rank < kRanks; ++rank) {
        storage[rank - kHeld].store(pieces.ranks[rank], warp % kGroupWarps * kWarpRows);
      }
      fence_proxy();
      synchronize_group(warp / kGroupWarps);
    }
  }

  // Starts `result = tokens @ columns^T`. Either side adds the same terms in the same order, so
  // that every pass gets the same bits.
  template <int kColumns>
  JAXFLASH_DEVICE void start_dot_products(
      Fragment<kColumns>& result, const SharedTile<kColumns, kWidth> (&columns)[kRanks]) const {
    using Product = Wgmma<Piece, kColumns>;
    const Factor own(storage_);
    const Factor other(columns);
    bool accumulate = false;
    wgmma_fence();
    each_term([&]<int kOfQuery, int kOfKey>() {
      constexpr int kOwn = kSide == Side::kQueries ? kOfQuery : kOfKey;
      constexpr int kOther = kSide == Side::kQueries ? kOfKey : kOfQuery;
#pragma unroll
      for (int i = 0; i < kWidth; i += kProductDepth) {
        const uint64_t right = other.along_width(kOther, i);
        if constexpr (kOwn < kHeld) {
          Product::from_registers(result.registers, accumulate, held_[kOwn].registers + i / 4,
                                  right);
        } else {
          Product::from_shared(result.registers, accumulate, own.along_width(kOwn - kHeld, i),
                               right);
        }
        accumulate = true;
      }
    });
    wgmma_commit();
  }

  // Starts `result = weights^T @ tokens`.
  JAXFLASH_DEVICE void start_transposed_sum(
      Fragment<kWidth>& result, const SharedTile<kGroupRows, kGroupRows> (&weights)[kRanks]) const
    requires(kHeld == 0)
  {
    const Factor left(weights);
    const Factor right(storage_);
    bool accumulate = false;
    wgmma_fence();
    each_term([&]<int kOfWeight, int kOwn>() {
#pragma unroll
      for (int i = 0; i < kGroupRows; i += kProductDepth) {
        Wgmma<Piece, kWidth, kAlongRows>::from_shared(result.registers, accumulate,
                                                      left.along_rows(kOfWeight, 0, i),
                                                      right.along_rows(kOwn, 0, i));
        accumulate = true;
      }
    });
    wgmma_commit();
  }

 private:
  Storage& storage_;
  PackedFragment<Piece, kWidth> held_[larger(kHeld, 1)];
};

// `totals = totals * kept + weights @ columns`, with a factor for each half. The tensor cores would
// truncate the totals at every step, so they start from zero, a panel at a time.
//
// It calls `on_start()` once the weights are ready. Any earlier, ptxas would move a barrier ahead
// of their arithmetic.
template <int kWidth, int kColumns, class OnStart>
JAXFLASH_DEVICE void add_weighted_sum(Fragment<kWidth>& totals, const float (&kept)[2],
                                      FragmentPieces<kColumns>& weights,
                                      const SharedTile<kColumns, kWidth> (&columns)[kRanks],
                                      OnStart on_start) {
  using Tile = SharedTile<kColumns, kWidth>;
  using Sums = Fragment<Tile::kPanelWidth>;
#pragma unroll
  for (int panel = 0; panel < Tile::kPanels; ++panel) {
    const Factor right(columns);
    Sums sums;
    bool accumulate = false;
    wgmma_fence();
    if (panel == 0) on_start();
    each_term([&]<int kOfWeight, int kOfColumn>() {
#pragma unroll
      for (int i = 0; i < kColumns; i += kProductDepth) {
        Wgmma<Piece, Tile::kPanelWidth, kAlongRows>::from_registers(
            sums.registers, accumulate, weights.ranks[kOfWeight].registers + i / 4,
            right.along_rows(kOfColumn, panel, i));
        accumulate = true;
      }
    });
    wgmma_commit();
    finish_products<0>(sums, weights.ranks[kHigh], weights.ranks[kMiddle], weights.ranks[kLow]);
    sums.each([&](float sum, int half, int slot) {
      float& total = totals(half, panel * Sums::kSlots + slot);
      total = fmaf(total, kept[half], sum);
      pin_register(total);  // Or the sums would hold their registers through the next product.
    });
  }
}

// Splits `weights` before anything that follows, as the products that read them need.
template <int kColumns>
JAXFLASH_DEVICE FragmentPieces<kColumns> split_now(const Fragment<kColumns>& weights) {
  FragmentPieces<kColumns> pieces(weights);
#pragma unroll
  for (auto& rank : pieces.ranks) pin(rank);
  return pieces;
}

}  // namespace jaxflash::cuda::sm90::float32
