// What a math warp knows of one query row and head: what it sees, and where its result goes.
#pragma once

#include "core/work.h"
#include "cuda/ptx/thread.cuh"

namespace trunkline::cuda {

/// A state, the output, or nowhere if the row is padding. It is packed into one word, since it
/// waits in registers throughout the main loop.
class Destination {
 public:
  TL_DEVICE static Destination none() { return {kNone}; }

  /// For what `item` finds from `position` on.
  TL_DEVICE static Destination of(const Shape& shape, const WorkItem& item, const Row& row,
                                  int q_head, int32_t position) {
    if (row.is_direct()) return {~(int64_t{row.token} << 32 | q_head)};
    return {Workspace::index(shape, row, item.state_of(row, position), q_head) |
            int64_t{item.spare_states} << kStateBits};
  }

  TL_DEVICE bool is_none() const { return code == kNone; }
  TL_DEVICE bool is_state() const { return code >= 0; }

  // Of the output.
  TL_DEVICE int32_t token() const { return static_cast<int32_t>(~code >> 32); }
  TL_DEVICE int32_t q_head() const { return static_cast<int32_t>(~code); }

  // Of a state.
  TL_DEVICE int64_t state() const { return code & ((int64_t{1} << kStateBits) - 1); }
  TL_DEVICE int32_t spare_states() const {
    return static_cast<int32_t>((code & ~kFolds) >> kStateBits);
  }
  TL_DEVICE Destination later_by(int32_t states) const { return {code + states}; }

  /// Whether the result is merged into what the state holds.
  TL_DEVICE bool folds() const { return code >= kFolds; }
  TL_DEVICE Destination folding() const { return {code | kFolds}; }

  int64_t code;

 private:
  static constexpr int kStateBits = 44;
  static constexpr int64_t kFolds = int64_t{1} << 62;
  static constexpr int64_t kNone = INT64_MIN;
};

struct alignas(16) RowTask {
  Range visible;            ///< within the item
  Destination destination;  ///< of the first part of the item that it sees

  TL_DEVICE RowTask for_part(Range part, Chunking chunking) const {
    if (chunking == Chunking::none || destination.is_none()) return *this;
    if (visible.intersect(part).empty()) return {visible, Destination::none()};
    if (is_folded_in(part, visible, chunking)) return {visible, destination.folding()};
    const int32_t earlier_parts = chunk_at(part.begin).index - chunk_at(visible.begin).index;
    return {visible, destination.later_by(earlier_parts)};
  }
};

}  // namespace trunkline::cuda
