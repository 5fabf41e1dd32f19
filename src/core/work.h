// What the planner hands to a back end.
#pragma once

#include "core/problem.h"
#include "core/state.h"

namespace trunkline {

/// A query token. Rows are ordered so that the requests that share a range are adjacent.
struct Row {
  int32_t token;  ///< its index in q and in the output
  int32_t request;
  int32_t position;
  Range visible;
  int32_t states;       ///< if 1, its only item writes the output; otherwise the merge does
  int64_t first_state;  ///< its states are consecutive in the workspace

  TL_INLINE bool is_direct() const { return states == 1; }
};

/// Some query rows attend to a range of KV tokens, under one or several KV heads.
struct WorkItem {
  int64_t table;  ///< position p lies in page `pages[table + p / page_size]`
  Range tokens;   ///< never empty, though any row may see none of it
  Range heads;    ///< KV heads
  Range rows;     ///< packed: r is query head r % group, of each KV head, of row r / group
  int32_t state;  ///< which of its rows' states this item gives
  /// How many states after that one it must mark empty. Heads are cut at different places, but a
  /// row has the same number of states for all of them, which spares a list per row and head.
  int32_t spare_states;
  int32_t share;
  bool narrow;  ///< which of the back end's two loops runs it
};

/// One plan's arrays, on the device that runs it.
struct Work {
  const Row* rows = nullptr;
  const WorkItem* items = nullptr;
  const int32_t* share_begin = nullptr;  ///< [shares + 1]: a share is a run of items
  const int32_t* pages = nullptr;        ///< the live part of each row of the block table
  int32_t row_count = 0;
  int32_t item_count = 0;
  int32_t shares = 0;
  int32_t merged_rows = 0;
  int64_t page_count = 0;
  int64_t state_count = 0;  ///< per query head
};

/// Partial states, [row][q_head][state], so that the merge reads them in one sweep.
struct Workspace {
  float* vectors = nullptr;
  Softmax* softmaxes = nullptr;

  static size_t bytes(const Shape& shape, const Work& work) {
    return work.state_count * shape.q_heads * (shape.v_dim * sizeof(float) + sizeof(Softmax));
  }

  static Workspace in(void* memory, const Shape& shape, const Work& work) {
    auto* vectors = static_cast<float*>(memory);
    float* end = vectors + work.state_count * shape.q_heads * shape.v_dim;
    return {vectors, reinterpret_cast<Softmax*>(end)};
  }

  TL_INLINE static int64_t index(const Shape& shape, const Row& row, int64_t state, int q_head) {
    return row.first_state * shape.q_heads + int64_t{q_head} * row.states + state;
  }

  /// Stores the softmax of the state at `index`, and marks the `spare` states after it empty.
  TL_INLINE void store(int64_t index, int32_t spare, Softmax softmax) const {
    softmaxes[index] = softmax;
    for (int64_t i = 1; i <= spare; ++i) softmaxes[index + i] = {};
  }

  TL_INLINE float* vector(const Shape& shape, int64_t index) const {
    return vectors + index * shape.v_dim;
  }
};

/// One run, as each thread sees it.
struct Job {
  Problem problem;
  Work work;
  Workspace workspace;
};

/// The states that a run left for one row and query head, as `Merge` reads them.
struct StoredStates {
  using Element = float;
  static constexpr bool kIsAligned = true;  ///< vectors start and end at multiples of 32 bytes

  const Job& job;
  const Row& row;
  int q_head;

  TL_INLINE ScoreUnit unit() const { return job.problem.unit; }
  TL_INLINE int64_t count() const { return row.states; }
  TL_INLINE Softmax softmax(int64_t i) const {
    return job.workspace.softmaxes[Workspace::index(job.problem.shape, row, i, q_head)];
  }
  TL_INLINE const float* vector(int64_t i) const {
    const Shape& shape = job.problem.shape;
    return job.workspace.vector(shape, Workspace::index(shape, row, i, q_head));
  }
};

/// The (output, LSE) pairs that a caller gave for one token and head, likewise.
template <class T>
struct GivenStates {
  using Element = T;
  static constexpr bool kIsAligned = false;

  const MergeProblem& problem;
  int64_t token;
  int64_t head;

  TL_INLINE static ScoreUnit unit() { return {}; }
  TL_INLINE int64_t count() const { return problem.parts; }
  TL_INLINE Softmax softmax(int64_t i) const {
    const float lse = *problem.lses.at<const float>(i, token, head);
    // FlashAttention-2 and FlashMLA mark an empty row with +inf.
    return lse == -kInfinity || lse == kInfinity ? Softmax{} : Softmax{lse, 1};
  }
  TL_INLINE const T* vector(int64_t i) const { return problem.outs.at<const T>(i, token, head); }
};

}  // namespace trunkline
