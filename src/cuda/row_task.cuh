// What a math warp knows of one query row and head: what it sees, and where its result goes.
#pragma once

#include "core/work.h"
#include "cuda/elements.cuh"

namespace trunkline::cuda {

constexpr int kWarpRows = 16;
constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = kGroupWarps * kWarpRows;

/// A state, the output, or nowhere if the row is padding. It is packed into one word, since shared
/// memory has no room for more.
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

  TL_DEVICE Destination for_part(Range part, Chunking chunking) const {
    if (chunking == Chunking::none || destination.is_none()) return destination;
    if (visible.intersect(part).empty()) return Destination::none();
    if (is_folded_in(part, visible, chunking)) return destination.folding();
    return destination.later_by(chunk_at(part.begin).index - chunk_at(visible.begin).index);
  }
};

/// Which row and query head, for what only some options need. A row that pads its tile names any.
struct RowId {
  uint32_t code;

  TL_DEVICE static RowId of(const Shape& shape, uint32_t row, int q_head) {
    return {row * shape.q_heads + q_head};
  }

  TL_DEVICE const Query& query(const Job& job) const {
    return job.work.rows[code / job.problem.shape.q_heads];
  }
  TL_DEVICE int32_t q_head(const Job& job) const {
    return static_cast<int32_t>(code % job.problem.shape.q_heads);
  }

  TL_DEVICE float factor(const Job& job) const {
    const Scoring& scoring = job.problem.scoring;
    return scoring.has_scales() ? scoring.factor(query(job), q_head(job)) : scoring.prescale;
  }
};

/// Where a lane's two rows go.
struct LaneDestinations {
  Destination of[2];
  RowId ids[2];

  /// Whether any of the warp's rows has a result to give.
  TL_DEVICE bool is_wanted() const {
    return ptx::ballot(!of[0].is_none() || !of[1].is_none()) != 0;
  }
};

/// A math group's rows, in shared memory. A lane reads its two as late as it can, so that they take
/// no registers in the main loop.
struct GroupRows {
  RowTask tasks[kGroupRows];
  RowId ids[kGroupRows];

  /// Of the lane's upper row. Its lower one is 8 further.
  TL_DEVICE static uint32_t own() {
    const uint32_t thread = static_cast<uint32_t>(fresh_thread_index()) % kGroupThreads;
    return thread / kWarpSize * kWarpRows + thread % kWarpSize / 4;
  }

  TL_DEVICE LaneDestinations destinations(Range part, Chunking chunking) const {
    const uint32_t row = own();
    return {{tasks[row].for_part(part, chunking), tasks[row + 8].for_part(part, chunking)},
            {ids[row], ids[row + 8]}};
  }
};

}  // namespace trunkline::cuda
