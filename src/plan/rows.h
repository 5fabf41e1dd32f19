// Step 8: list the query rows, and number each one's states.
//
// The numbers fix the order of the merge, and so the bits of the result.
#pragma once

#include "core/work.h"
#include "plan/spans.h"

namespace trunkline::plan {

/// Without their states, which depend on the cuts.
template <class Executor>
TL_PORTABLE Row* list_rows(Executor& exec, const Requests& requests, const Forest& forest,
                           const Mask& mask) {
  Row* rows = exec.keep(&Kept::rows, forest.first_row[forest.size]);
  exec.expand(forest.first_row, forest.size, [&](int32_t rank, int32_t i) {
    const Request& request = requests.at_rank(rank);
    const auto query = static_cast<int32_t>(i - forest.first_row[rank]);
    const int32_t position = request.position(query);
    rows[i] = {.token = request.queries.begin + query,
               .request = requests.order[rank],
               .position = position,
               .visible = request.is_faulty ? Range{} : mask.visible(position, request.length),
               .kind = request.is_faulty ? Row::Kind::faulty : Row::Kind::merged};
  });
  return rows;
}

namespace detail {

/// Counts the states along the path from the root to `node`, before span `end` of it.
TL_INLINE int32_t states_before(const Forest& forest, const Spans& spans, int32_t node,
                                int64_t end) {
  int32_t states = 0;
  while (true) {
    for (int64_t i = spans.first_of_node[node]; i < end; ++i) states += spans[i].states();
    node = forest.nodes[node].above;
    if (node == kNoNode) return states;
    end = spans.first_of_node[node + 1];
  }
}

/// The row's states follow its path from the root, and each span's follow its tokens.
TL_INLINE void number_by_path(Row& row, const Forest& forest, const Spans& spans, int32_t leaf) {
  const int32_t states = states_before(forest, spans, leaf, spans.first_of_node[leaf + 1]);
  if (states == 1) {
    row.kind = Row::Kind::direct;
  } else {
    row.states = states;
  }
}

/// The row has a state for each chunk that it sees, but only one for those of a folded span.
TL_INLINE void number_by_chunk(Row& row, const Forest& forest, const Spans& spans, int32_t leaf) {
  if (row.visible.empty()) return;
  int32_t root = leaf;
  while (forest.nodes[root].above != kNoNode) root = forest.nodes[root].above;
  const Span& first = spans[spans.first_of_node[root]];
  const int32_t last_folded = first.chunking == Chunking::folded ? first.tokens.end - 1 : 0;
  const Range listed{clamped(last_folded, row.visible.begin, row.visible.end - 1), row.visible.end};
  row.first_chunk = chunk_at(listed.begin).index;
  row.states = count_chunks(listed);
}

}  // namespace detail

template <class Executor>
TL_PORTABLE void number_states(Executor& exec, const Forest& forest, const Spans& spans,
                               const Settings& settings, Row* rows, Tally& tally) {
  exec.for_each(spans.count, [&](int32_t i) {
    spans[i].first_state = detail::states_before(forest, spans, spans[i].node, i);
  });
  exec.expand(forest.first_row, forest.size, [&](int32_t rank, int32_t i) {
    if (settings.batch_invariant) {
      detail::number_by_chunk(rows[i], forest, spans, forest.size + rank);
    } else {
      detail::number_by_path(rows[i], forest, spans, forest.size + rank);
    }
  });

  tally.rows = static_cast<int32_t>(forest.first_row[forest.size]);
  const int64_t* first = exec.scan(tally.rows, [&](int32_t i) { return rows[i].states; });
  tally.states = first[tally.rows];
  tally.merged_rows = static_cast<int32_t>(exec.sum(tally.rows, [&](int32_t i) {
    rows[i].first_state = first[i];
    return rows[i].is_direct() ? 0 : 1;
  }));
}

}  // namespace trunkline::plan
