#include "cpu/gradient_sums.h"

#include <cmath>
#include <cstring>

namespace jaxflash::cpu {

void GradientSums::Sum::add(double x) {
  if (!std::isfinite(x)) {
    beyond_ += static_cast<float>(x);
    return;
  }
  const int top = std::ilogb(x) >> 5;
  for (int moves = 0; top_ + moves < top && moves < 3; ++moves) {
    places_[2] = places_[1];
    places_[1] = places_[0];
    places_[0] = 0;
  }
  top_ = larger(top_, top);
  double rest = std::ldexp(x, -32 * top);
  for (int place = top_ - top; place < 3; ++place) {
    const auto digit = static_cast<int64_t>(rest);
    places_[place] += digit;
    rest = (rest - digit) * 0x1p32;
  }
}

double GradientSums::Sum::value() const {
  if (beyond_ != 0) return std::isnan(beyond_) ? NAN : beyond_;
  return std::ldexp(places_[0] + places_[1] * 0x1p-32 + places_[2] * 0x1p-64, 32 * top_);
}

GradientSums::GradientSums(const Mods& mods, ScalarType real)
    : mods_(mods), real_(real), starts_(mods.capture_count) {
  size_t size = 0;
  for (int capture = 0; capture < mods.capture_count; ++capture) {
    starts_[capture] = size;
    if (mods.captures[capture].gradient) size += mods.captures[capture].size;
  }
  sums_ = std::vector<Sum>(size);
}

void GradientSums::add(const Share* shares, int count) {
  const std::lock_guard lock(mutex_);
  for (int i = 0; i < count; ++i) {
    sums_[starts_[shares[i].capture] + shares[i].index].add(shares[i].value);
  }
}

void GradientSums::write() const {
  for (int capture = 0; capture < mods_.capture_count; ++capture) {
    const Capture& array = mods_.captures[capture];
    for (int index = 0; array.gradient && index < array.size; ++index) {
      const double sum = sums_[starts_[capture] + index].value();
      if (real_ == ScalarType::kFloat64) {
        static_cast<double*>(array.gradient)[index] = sum;
      } else {
        static_cast<float*>(array.gradient)[index] = static_cast<float>(sum);
      }
    }
  }
}

BlockSums::BlockSums(GradientSums* totals, Scratch& scratch) : totals_(totals) {
  if (!totals) return;
  const Mods& mods = totals->mods();
  for (int capture = 0; capture < mods.capture_count; ++capture) {
    if (!mods.captures[capture].gradient) continue;
    while (cache_size_ < smaller(mods.captures[capture].size, kLargestCache)) cache_size_ *= 2;
  }
  for (int capture = 0; capture < mods.capture_count; ++capture) {
    starts_[capture] = entries_;
    if (mods.captures[capture].gradient) entries_ += cache_size_;
  }
  evicted_ = static_cast<Share*>(scratch.take((kBatch + entries_) * sizeof(Share)));
  cache_ = evicted_ + kBatch;
  for (int entry = 0; entry < entries_; ++entry) cache_[entry] = {0, -1, 0};
}

void BlockSums::evict(Share& entry) {
  if (entry.value != 0) evicted_[waiting_++] = entry;
  entry = {0, -1, 0};
  if (waiting_ < kBatch) return;
  totals_->add(evicted_, waiting_);
  waiting_ = 0;
}

void BlockSums::finish_block() {
  if (!totals_) return;
  for (int entry = 0; entry < entries_; ++entry) evict(cache_[entry]);
  totals_->add(evicted_, waiting_);
  waiting_ = 0;
}

template <class Real>
void BlockSums::add_tile(int capture, const Tile& tile) {
  const Capture array = totals_->mods().captures[capture];
  Share* cache = cache_ + starts_[capture];
  const auto add_at = [&, last = cache_size_ - 1](int32_t unclamped, double share) {
    const int index = array.clamp(unclamped);
    Share& entry = cache[index & last];
    if (entry.index != index) [[unlikely]] {
      evict(entry);
      entry = {capture, index, 0};
    }
    entry.value += share;
  };
  const auto* indices = static_cast<const int32_t*>(tile.indices.data);
  const auto* shares = static_cast<const Real*>(tile.shares.data);
  const auto* cotangents = static_cast<const Real*>(tile.cotangents);
  const int lanes = tile.lanes;

  // Often all pairs read one element, and each addition to it would wait for the one before.
  const int distinct = tile.indices.stride ? tile.keys * lanes : lanes;
  if (std::memcmp(indices, indices + 1, (distinct - 1) * sizeof(int32_t)) == 0) {
    constexpr int kWidestStrip = 32;
    Real sums[kWidestStrip] = {};
    for (int key = 0; key < tile.keys; ++key, shares += tile.shares.stride, cotangents += lanes) {
      for (int lane = 0; lane < lanes; ++lane) {
        const Real share = shares[lane];
        sums[lane] += cotangents[lane] != 0 ? share : 0;
      }
    }
    for (int lane = 0; lane < lanes; ++lane) add_at(indices[0], sums[lane]);
    return;
  }
  for (int key = 0; key < tile.keys; ++key) {
    for (int lane = 0; lane < lanes; ++lane) {
      if (cotangents[key * lanes + lane] == 0) continue;
      add_at(indices[key * tile.indices.stride + lane], shares[key * tile.shares.stride + lane]);
    }
  }
}

void BlockSums::add(int capture, const Tile& tile) {
  if (!totals_ || !totals_->mods().captures[capture].gradient) return;
  if (totals_->real() == ScalarType::kFloat64) {
    add_tile<double>(capture, tile);
  } else {
    add_tile<float>(capture, tile);
  }
}

}  // namespace jaxflash::cpu
