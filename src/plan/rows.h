// Lists the query rows for step 6, and as step 8 numbers each one's states.
//
// The numbers fix the order of the merge, and so the bits of the result.
#pragma once

#include "core/work.h"
#include "plan/spans.h"

namespace trunkline::plan {

/// Without their states, which depend on the cuts.
template <class Executor>
TL_PORTABLE Row* list_rows(Executor& exec, const Requests& requests, const Forest& forest,
                           const Settings& settings) {
  Row* rows = exec.keep(&Kept::rows, forest.first_row[forest.size]);
  exec.expand(forest.first_row, forest.size, [&](int32_t rank, int32_t i) {
    const Request& request = requests.at_rank(rank);
    const auto number = static_cast<int32_t>(i - forest.first_row[rank]);
    // A row that sees nothing lies at the end of the live range, so that no end ever falls.
    Row row{{.token = request.queries.begin + number,
             .request = requests.given_index(requests.order[rank])},
            {request.live.end, request.live.end},
            request.is_faulty ? Row::Kind::faulty : Row::Kind::merged};
    if (!request.is_faulty && number < request.used_queries) {
      row.number = number;
      row.position = request.position(number);
      row.visible = settings.mask.visible(row.position, request.length, request.part);
    }
    if (row.visible.contains(row.position)) {
      const int32_t page_size = settings.shape.page_size;
      const int32_t place = row.position + request.shift;
      row.slot = int64_t{requests.pages[request.table + place / page_size]} * page_size +
                 place % page_size;
    }
    rows[i] = row;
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

/// Gives each token's two rows one run of states: the main part's, then the sinks'.
template <class Executor>
TL_PORTABLE void join_sinks(Executor& exec, const Requests& requests, const Forest& forest,
                            Row* rows, int32_t tokens) {
  auto* row_of = exec.template allocate<int32_t>(2 * int64_t{tokens});
  exec.expand(forest.first_row, forest.size, [&](int32_t rank, int32_t i) {
    row_of[2 * rows[i].token + (requests.at_rank(rank).part == Part::main ? 0 : 1)] = i;
  });
  const int64_t* first = exec.scan(tokens, [&](int32_t token) {
    return rows[row_of[2 * token]].states + rows[row_of[2 * token + 1]].states;
  });
  exec.for_each(tokens, [&](int32_t token) {
    Row& main = rows[row_of[2 * token]];
    Row& sinks = rows[row_of[2 * token + 1]];
    if (sinks.kind == Row::Kind::faulty) main.kind = Row::Kind::faulty;
    sinks.kind = Row::Kind::sinks;
    sinks.other_states = main.states;
    main.states = sinks.states += main.states;
    main.first_state = sinks.first_state = first[token];
  });
}

}  // namespace detail

template <class Executor>
TL_PORTABLE void number_states(Executor& exec, const Requests& requests, const Forest& forest,
                               const Spans& spans, const Settings& settings, Row* rows,
                               Tally& tally) {
  exec.for_each(spans.count, [&](int32_t i) {
    spans[i].first_state = detail::states_before(forest, spans, spans[i].node, i);
  });
  const bool has_sinks = settings.mask.parts() > 1;
  exec.expand(forest.first_row, forest.size, [&](int32_t rank, int32_t i) {
    const int32_t leaf = forest.size + rank;
    if (settings.batch_invariant) return detail::number_by_chunk(rows[i], forest, spans, leaf);
    // The row's states follow its path from the root, and each span's follow its tokens.
    const int32_t states =
        detail::states_before(forest, spans, leaf, spans.first_of_node[leaf + 1]);
    if (states == 1 && !has_sinks) {
      rows[i].kind = Row::Kind::direct;
    } else {
      rows[i].states = states;
    }
  });

  tally.rows = static_cast<int32_t>(forest.first_row[forest.size]);
  tally.tokens = tally.rows / settings.mask.parts();
  const int64_t* first = exec.scan(tally.rows, [&](int32_t i) { return rows[i].states; });
  tally.states = first[tally.rows];
  tally.merged_rows = static_cast<int32_t>(exec.sum(tally.rows, [&](int32_t i) {
    rows[i].first_state = first[i];
    return rows[i].is_direct() ? 0 : 1;
  }));
  if (has_sinks) detail::join_sinks(exec, requests, forest, rows, tally.tokens);
}

}  // namespace trunkline::plan
