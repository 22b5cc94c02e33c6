#include "cpu/forward_plan.h"

#include <algorithm>

namespace jaxflash::cpu {
namespace {

// A sequence with no more queries than this is decoding: its heads share tasks, and its keys are
// cut.
constexpr int kFewQueries = 16;
constexpr int kMostPieces = 64;
// Reading a key and a value takes about as long as their products with this many queries.
constexpr int kQueriesPerRead = 8;

// Cuts the keys that some query sees, for tasks of `rows` rows. There is at least one piece, since
// results must be written.
Cut cut_visible_keys(const Mask& mask, int b, int rows, bool is_invariant) {
  Interval reach;
  for (int query = 0; query < mask.queries.count; ++query) {
    reach = hull(reach, mask.interval<Side::kQueries>(b, query));
  }
  if (reach.empty()) return whole(1);
  const int alignment = is_invariant ? kPieceKeys : kTileKeys;
  const int origin = reach.begin / alignment * alignment;
  const int size = reach.end - origin;
  if (is_invariant) {
    // These pieces cannot grow, and each segment has its own. One task gives the same bits.
    const bool fits = ceil_div(size, kPieceKeys) <= kMostPieces * kBlockQueries / rows;
    return {size, fits && !mask.keys.segments ? kPieceKeys : size, origin};
  }
  const int pieces = clamped(size / kPieceKeys, 1, kMostPieces);
  return {size, round_up(ceil_div(size, pieces), kTileKeys), origin};
}

}  // namespace

ForwardPlan::ForwardPlan(const Attention& attention, const Pages* pages,
                         const int32_t* query_starts)
    : attention_(attention), pages_(pages), ragged_(query_starts) {
  const Shape& shape = attention.shape;
  const int32_t* contexts = attention.mask.keys.lengths;
  entries_.reserve(shape.batch);
  int32_t end = ragged_ ? query_starts[0] : 0;
  for (int b = 0; b < shape.batch; ++b) {
    if (ragged_) {
      const int32_t start = end;
      end = larger(start, query_starts[b + 1]);
      add(b, Sequence::ragged(start, end, shape.queries, contexts[b]));
    } else {
      add(b, pages ? Sequence::dense(shape.queries, contexts[b]) : Sequence{0, shape.queries, 0});
    }
  }
  partials_.reset(new std::byte[bytes_]);
}

void ForwardPlan::add(int b, Sequence sequence) {
  const Shape& shape = attention_.shape;
  const int group = shape.heads / shape.key_heads;
  Entry entry{
      sequence, {group, 1}, whole(larger(attention_.mask.keys.length(b), 1)), tasks_, bytes_};
  if (0 < sequence.queries && sequence.queries <= kFewQueries) {
    if (!attention_.dropout.seeds)
      entry.group.step = smaller(group, kBlockQueries / sequence.queries);
    entry.keys = cut_visible_keys(mask_of(attention_.mask, sequence), b,
                                  entry.group.step * sequence.queries, attention_.is_invariant);
  }
  entries_.push_back(entry);

  const int64_t blocks =
      int64_t{shape.key_heads} * entry.group.pieces() * ceil_div(sequence.queries, kBlockQueries);
  const int pieces = entry.keys.pieces();
  if (pieces > 1) {
    for (int64_t block = 0; block < blocks; ++block)
      merges_.push_back({tasks_ + block * pieces, pieces});
    bytes_ += blocks * pieces * partial_bytes(entry);
  }
  tasks_ += blocks * pieces;
  work_ += (1.0 * shape.heads * sequence.queries + 1.0 * blocks * kQueriesPerRead) *
           entry.keys.size * (1.0 * shape.head_size + shape.value_size);
}

size_t ForwardPlan::partial_bytes(const Entry& entry) const {
  return partial_size(attention_.shape) * entry.group.step * entry.sequence.queries *
         size_of(real_type(attention_.dtype));
}

Interval ForwardPlan::tokens() const {
  if (entries_.empty()) return {};
  const Sequence& last = entries_.back().sequence;
  return {entries_.front().sequence.first, last.first + last.queries};
}

ForwardTask ForwardPlan::task(int64_t index) const {
  const auto found = std::ranges::upper_bound(entries_, index, {}, &Entry::first_task) - 1;
  const Entry& entry = *found;
  const int b = static_cast<int>(found - entries_.begin());

  index -= entry.first_task;
  const int pieces = entry.keys.pieces();
  const int64_t block = index / pieces;
  // Later queries go first: when causal, they take longest.
  const Cut queries{entry.sequence.queries, kBlockQueries};
  const Interval own_queries = queries.piece(queries.pieces() - 1 - block % queries.pieces());
  const int64_t heads = block / queries.pieces();
  Cut group = entry.group;
  group.origin = static_cast<int>(heads / group.pieces()) * group.size;

  const Part part{b, group.piece(heads % group.pieces()), own_queries,
                  entry.keys.piece(index % pieces)};
  ForwardTask task{part, entry.sequence, ragged_ ? 0 : b, pages_};
  if (pieces > 1) {
    // A block of fewer heads than the others packs its pieces closer.
    const size_t bytes = partial_bytes(entry);
    const size_t own_bytes = bytes / group.step * (part.heads.end - part.heads.begin);
    task.partials =
        partials_.get() + entry.first_partial + block * pieces * bytes + index % pieces * own_bytes;
  }
  return task;
}

}  // namespace jaxflash::cpu
