#include "cpu/segments.h"

#include <algorithm>

namespace jaxflash::cpu {
namespace {

bool by_id(const Segment& a, const Segment& b) { return a.id < b.id; }

}  // namespace

SegmentIndex::SegmentIndex(const Attention& attention) {
  const Tokens& keys = attention.mask.keys;
  if (!keys.segments) return;
  starts_.push_back(0);
  std::vector<Segment> runs;
  for (int b = 0; b < attention.shape.batch; ++b) {
    runs.clear();
    for (int key = 0, length = keys.length(b); key < length; ++key) {
      const int32_t id = keys.segment(b, key);
      if (runs.empty() || runs.back().id != id) runs.push_back({id, {key, key}});
      ++runs.back().keys.end;
    }
    std::sort(runs.begin(), runs.end(), by_id);
    for (const Segment& run : runs) {
      if (segments_.size() > starts_.back() && segments_.back().id == run.id) {
        segments_.back() = {run.id, hull(segments_.back().keys, run.keys), true};
      } else {
        segments_.push_back(run);
      }
    }
    starts_.push_back(segments_.size());
  }
}

Segment SegmentIndex::find(int b, int32_t id) const {
  if (starts_.empty()) return {};
  const auto end = segments_.begin() + starts_[b + 1];
  const auto found = std::lower_bound(segments_.begin() + starts_[b], end, Segment{id}, by_id);
  return found != end && same_segment(found->id, id) ? *found : Segment{};
}

}  // namespace jaxflash::cpu
