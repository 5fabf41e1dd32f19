// What the planner hands to a back end.
#pragma once

#include "core/chunk.h"
#include "core/problem.h"
#include "core/state.h"

namespace trunkline {

/// A query token. Rows are ordered so that the requests that share a range are adjacent.
struct Row : Query {
  enum class Kind : std::uint8_t {
    direct,  ///< its only item writes the output
    merged,  ///< the merge does, from its states, of which it may have none
    faulty,  ///< the merge writes NaN
    sinks,   ///< a token's second row, which only adds states to those of its first
  };

  Range visible{};
  Kind kind = Kind::merged;
  int32_t first_chunk = 0;   ///< under `Chunking`, the last chunk that goes into its first state
  int32_t states = 0;        ///< of its token in the workspace, where they are consecutive
  int32_t other_states = 0;  ///< how many of those come before the row's own
  int64_t first_state = 0;
  int64_t slot = -1;  ///< in the caches, of its token's own K and V

  TL_INLINE bool is_direct() const { return kind == Kind::direct; }
  TL_INLINE bool is_left_to_merge() const { return kind == Kind::merged || kind == Kind::faulty; }

  friend bool operator==(const Row&, const Row&) = default;
};

/// How an item stores what it finds. With chunks, it takes them one by one from a fresh state, on
/// tiles at fixed positions, and stores nothing for a row that sees nothing of a chunk.
enum class Chunking : std::uint8_t {
  none,    ///< one state for each row
  listed,  ///< a state for each chunk
  folded,  ///< each chunk is merged at once into the row's first state, which saves memory
};

/// What an item takes from a fresh state, when `tokens` remain of it.
TL_INLINE Range first_part(Range tokens, Chunking chunking) {
  return chunking == Chunking::none ? tokens : tokens.intersect(chunk_at(tokens.begin).tokens);
}

/// Whether an earlier part has left a state to which `part` is added.
TL_INLINE bool is_folded_in(Range part, Range visible, Chunking chunking) {
  return chunking == Chunking::folded && visible.begin < part.begin;
}

/// Some query rows attend to a range of KV tokens, under one or several KV heads.
struct WorkItem {
  int64_t table;  ///< position p lies in page `pages[table + (p + shift) / page_size]`
  int32_t shift;
  Range tokens;  ///< never empty, though any row may see none of it
  Range heads;   ///< KV heads
  /// Empty only for the spare member of a gang.
  Range rows;     ///< packed: r is query head r % group, of each KV head, of row r / group
  int32_t state;  ///< without chunks, which of its rows' states this item gives
  /// How many states after that one it must mark empty. Heads are cut at different places, but a
  /// row has the same number of states for all of them, which spares a list per row and head.
  int32_t spare_states;
  bool narrow;     ///< which of the back end's two loops runs it
  bool is_reread;  ///< items for other rows read the same tokens
  Chunking chunking;

  /// The state of `row` that takes the token at `position`.
  TL_INLINE int32_t state_of(const Row& row, int32_t position) const {
    if (chunking == Chunking::none) return row.other_states + state;
    return row.other_states + greater(chunk_at(position).index - row.first_chunk, 0);
  }

  friend bool operator==(const WorkItem&, const WorkItem&) = default;
};

/// The sizes of a plan. A GPU's are known only there.
struct Tally {
  bool is_valid = false;  ///< if not, every row is faulty
  int32_t tokens = 0;
  int32_t rows = 0;
  int32_t merged_rows = 0;  ///< those that are not direct
  int32_t items = 0;
  int32_t shares = 0;
  int32_t workers = 0;  ///< that the work is worth
  /// The last items, which are in no share. Workers take them one by one, as they run out of work.
  int32_t queued = 0;
  int32_t taken = 0;     ///< a GPU's count of those, which is 0 between runs
  int32_t short_q = -1;  ///< a run leaves q's tokens here if they were fewer than `tokens`
  int64_t states = 0;    ///< per query head

  friend bool operator==(const Tally&, const Tally&) = default;
};

/// One plan's arrays, on the device that runs it.
struct Work {
  Tally* tally = nullptr;
  const Row* rows = nullptr;
  const WorkItem* items = nullptr;
  /// A share is a run of items. There is one for each worker at least, which may be empty.
  const int32_t* share_begin = nullptr;
  const int32_t* pages = nullptr;  ///< the live part of each row of the block table
};

/// Partial states, [row][q_head][state], so that the merge reads them in one sweep.
struct Workspace {
  static constexpr size_t kAlignment = 128;

  float* vectors = nullptr;
  Softmax* softmaxes = nullptr;

  /// For `states` per query head.
  static size_t bytes(const Shape& shape, int64_t states) {
    return states * shape.q_heads * (shape.v_dim * sizeof(float) + sizeof(Softmax));
  }

  static Workspace in(void* memory, const Shape& shape, int64_t states) {
    auto* vectors = static_cast<float*>(memory);
    float* end = vectors + states * shape.q_heads * shape.v_dim;
    return {vectors, reinterpret_cast<Softmax*>(end)};
  }

  TL_INLINE static int64_t index(const Shape& shape, const Row& row, int64_t state, int q_head) {
    return row.first_state * shape.q_heads + int64_t{q_head} * row.states + state;
  }

  /// Stores the softmax of the state at `index`, and marks the `spare` states after it empty.
  TL_INLINE void store(int64_t index, int32_t spare, Softmax softmax) const {
    softmaxes[index] = softmax;
    TL_ROLLED for (int32_t i = 1; i <= spare; ++i) softmaxes[index + i] = {};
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

  /// On a GPU, only the kernels can tell.
  TL_INLINE bool q_is_short() const { return problem.tokens < work.tally->tokens; }

  /// Whether the items write all of the output.
  TL_INLINE bool needs_no_merge() const {
    const Tally& tally = *work.tally;
    return tally.is_valid && tally.merged_rows == 0 && tally.tokens == problem.tokens;
  }

  TL_INLINE bool has_rows() const { return work.tally->is_valid && !q_is_short(); }

  TL_INLINE int32_t rows_for_merge() const {
    return problem.tokens + (has_rows() ? work.tally->rows - work.tally->tokens : 0);
  }

  /// The plan's rows, then one without states for each token by which q is padded.
  TL_INLINE Row row_for_merge(int32_t index) const {
    const Tally& tally = *work.tally;
    if (!has_rows()) return {{.token = index}, {}, Row::Kind::faulty};
    return index < tally.rows ? work.rows[index]
                              : Row{{.token = index - tally.rows + tally.tokens}};
  }
};

/// The states that a run left for one row and query head, as a merge reads them.
struct StoredStates {
  using Element = float;
  static constexpr bool kIsAligned = true;  ///< vectors start and end at multiples of 32 bytes

  const Job& job;
  const Row& row;
  int q_head;

  TL_INLINE ScoreUnit unit() const { return job.problem.scoring.unit; }
  TL_INLINE Finished finish(Softmax total) const {
    return job.problem.ending.finish(total, job.problem.scoring, row, q_head);
  }
  TL_INLINE Softmax start() const { return {.sum = row.kind == Row::Kind::faulty ? kNan : 0}; }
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
  TL_INLINE static Finished finish(Softmax total) { return Finished::plain(total, {}); }
  TL_INLINE static Softmax start() { return {}; }
  TL_INLINE int64_t count() const { return problem.parts; }
  TL_INLINE Softmax softmax(int64_t i) const {
    const float lse = *problem.lses.at<const float>(i, token, head);
    // FlashAttention-2 and FlashMLA mark an empty row with +inf.
    return lse == -kInfinity || lse == kInfinity ? Softmax{} : Softmax{lse, 1};
  }
  TL_INLINE const T* vector(int64_t i) const { return problem.outs.at<const T>(i, token, head); }
};

}  // namespace trunkline
