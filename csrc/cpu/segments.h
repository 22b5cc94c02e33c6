// Where each segment's keys lie, so that a query need not look at the others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/call.h"

namespace jaxflash::cpu {

struct Segment {
  int32_t id = -1;
  Interval keys;           // from its first key to its last
  bool scattered = false;  // whether other segments' keys lie in between
};

class SegmentIndex {
 public:
  explicit SegmentIndex(const Attention& attention);

  // Its interval is empty if no key has the id, or if the id is negative.
  Segment find(int b, int32_t id) const;

 private:
  std::vector<Segment> segments_;  // by batch entry, then by id
  std::vector<size_t> starts_;     // where each batch entry's begin, and where the last's end
};

}  // namespace jaxflash::cpu
