// Steps 6 and 7: cut the spans into shares by their cost, and number each row's states.
//
// The cells are laid end to end on an axis of cost. The axis is cut into shares, and an item is the
// part of a cell that lies in one share.
#pragma once

#include "core/work.h"
#include "plan/cells.h"

namespace trunkline::plan {

namespace detail {

/// Where the axis is cut. Where workers claim shares as they go, the shares shrink towards the end,
/// so that no worker is left alone with a long last one.
struct Axis {
  Cost length;
  int32_t shares;
  bool tapers;

  TL_INLINE Cost mean_share() const { return ceil_div(length, shares); }

  TL_INLINE Cost end_of(int32_t share) const {
    if (!tapers) return (share + 1) * mean_share();
    const int64_t left = shares - 1 - share;
    return length - length / shares * left / shares * left;
  }

  TL_INLINE int32_t share_at(Cost offset) const {
    if (!tapers) return static_cast<int32_t>(offset / mean_share());
    return first_where({0, shares}, [&](int32_t share) { return offset < end_of(share); });
  }
};

/// Calls `visit(tokens, share, index)` for each part of a cell that starts at `start` on the axis,
/// and returns how many there are.
template <class Visit>
TL_INLINE int32_t for_each_part(const Cell& cell, const Span& span, Cost start, const Axis& axis,
                                bool may_cut, Visit visit) {
  // A sliver costs a whole item and a state, more than the imbalance that it would mend.
  const Cost sliver = may_cut ? greater(span.fixed_cost, axis.mean_share() / 64) : cell.cost;
  const auto position_at = [&](Cost offset) {
    if (offset < sliver || cell.cost - offset < sliver) {
      return 2 * offset < cell.cost ? cell.tokens.begin : cell.tokens.end;
    }
    const int32_t tiles = count_tiles(cell.tokens, span.tile_tokens);
    const double fraction = static_cast<double>(offset) / static_cast<double>(cell.cost);
    const int32_t tile = (static_cast<int32_t>(2 * fraction * tiles) + 1) / 2;
    return clamped(tile_origin(cell.tokens) + tile * span.tile_tokens, cell.tokens.begin,
                   cell.tokens.end);
  };
  int32_t parts = 0;
  int32_t begin = cell.tokens.begin;
  for (int32_t share = axis.share_at(start); begin < cell.tokens.end; ++share) {
    const int32_t end = position_at(axis.end_of(share) - start);
    if (end <= begin) continue;
    visit(Range{begin, end}, share, parts++);
    begin = end;
  }
  return parts;
}

template <class Executor>
TL_PORTABLE Row* list_rows(Executor& exec, const Requests& requests, const Forest& forest,
                           const Mask& mask) {
  Row* rows = exec.template allocate<Row>(forest.first_row[forest.size]);
  exec.for_each_team(forest.size, [&](int32_t rank, const auto& team) {
    const Request& request = requests[forest.order[rank]];
    team.for_each(request.queries.size(), [&](int32_t query) {
      const int32_t position = request.position(query);
      rows[forest.first_row[rank] + query] = {.token = request.queries.begin + query,
                                              .request = forest.order[rank],
                                              .position = position,
                                              .visible = mask.visible(position, request.length),
                                              .states = 0,
                                              .first_state = 0};
    });
  });
  return rows;
}

/// A row's states follow its path from the root, and each span's follow its tokens. That fixes the
/// order of the merge, and so the bits of the result.
template <class Executor>
TL_PORTABLE void number_states(Executor& exec, const Forest& forest, const Spans& spans, Row* rows,
                               Work& work) {
  // Counts the states along the path to `node`, up to and not including span `end` of it.
  const auto states_before = [&](int32_t node, int64_t end) {
    int32_t states = 0;
    while (true) {
      for (int64_t i = spans.first_of_node[node]; i < end; ++i) states += spans[i].states();
      node = forest.nodes[node].above;
      if (node == kNoNode) return states;
      end = spans.first_of_node[node + 1];
    }
  };
  exec.for_each(spans.count,
                [&](int32_t i) { spans[i].first_state = states_before(spans[i].node, i); });
  exec.for_each_team(forest.size, [&](int32_t rank, const auto& team) {
    const int32_t leaf = forest.size + rank;
    const int32_t states = states_before(leaf, spans.first_of_node[leaf + 1]);
    const Range own = forest.rows(forest.nodes[leaf]);
    team.for_each(own.size(), [&](int32_t i) { rows[own.begin + i].states = states; });
  });

  const int64_t* first = exec.scan(
      work.row_count, [&](int32_t i) { return rows[i].is_direct() ? 0 : rows[i].states; });
  work.state_count = first[work.row_count];
  work.merged_rows = static_cast<int32_t>(exec.sum(work.row_count, [&](int32_t i) {
    rows[i].first_state = first[i];
    return rows[i].is_direct() ? 0 : 1;
  }));
}

template <class Executor>
TL_PORTABLE const int32_t* find_share_begins(Executor& exec, const Work& work) {
  auto* begins = exec.template allocate<int32_t>(work.shares + 1);
  exec.for_each(work.item_count + 1, [&](int32_t i) {
    const int32_t before = i == 0 ? -1 : work.items[i - 1].share;
    const int32_t here = i == work.item_count ? work.shares : work.items[i].share;
    for (int32_t share = before + 1; share <= here; ++share) begins[share] = i;
  });
  return begins;
}

}  // namespace detail

/// `forced_splits`, if not 0, is the number of parts to cut each span into.
template <class Executor>
TL_PORTABLE Work schedule(Executor& exec, const Requests& requests, const Forest& forest,
                          const Spans& spans, const Shape& shape, const Mask& mask,
                          int32_t forced_splits) {
  Row* rows = detail::list_rows(exec, requests, forest, mask);
  const detail::Cells cells = detail::make_cells(exec, forest, spans, rows, shape, forced_splits);

  const Cost* starts = exec.scan(cells.count, [&](int32_t i) { return cells.each[i].cost; });
  const detail::Axis axis{starts[cells.count], spans.shares, spans.tapers};
  const auto for_each_part = [&](int32_t i, auto visit) {
    const Span& span = spans[cells.each[i].span];
    // One cut sends all of a span's rows through the merge, and many small cells balance without.
    const bool may_cut = forced_splits == 0 && span.cells.size() <= 4 * spans.shares;
    return detail::for_each_part(cells.each[i], span, starts[i], axis, may_cut, visit);
  };
  const int64_t* first_item = exec.scan(
      cells.count, [&](int32_t i) { return for_each_part(i, [](Range, int32_t, int32_t) {}); });
  const auto parts_of = [&](int64_t cell) {
    return static_cast<int32_t>(first_item[cell + 1] - first_item[cell]);
  };
  exec.for_each(spans.count, [&](int32_t i) {
    for (int32_t cell = spans[i].cells.begin; cell < spans[i].cells.end; ++cell) {
      spans[i].states_per_chunk = greater(spans[i].states_per_chunk, parts_of(cell));
    }
  });

  auto* items = exec.template allocate<WorkItem>(first_item[cells.count]);
  Work work{.rows = rows,
            .items = items,
            .pages = requests.pages,
            .row_count = static_cast<int32_t>(forest.first_row[forest.size]),
            .item_count = static_cast<int32_t>(first_item[cells.count]),
            .shares = spans.shares,
            .page_count = requests.page_count};
  detail::number_states(exec, forest, spans, rows, work);

  exec.for_each(cells.count, [&](int32_t i) {
    const detail::Cell& cell = cells.each[i];
    const Span& span = spans[cell.span];
    const Request& holder = requests[forest.order[forest.nodes[span.node].ranks.begin]];
    for_each_part(i, [&](Range tokens, int32_t share, int32_t part) {
      items[first_item[i] + part] = {
          .table = holder.table,
          .tokens = tokens,
          .heads = cell.heads,
          .rows = cell.rows,
          .state = span.first_state + cell.chunk * span.states_per_chunk + part,
          .spare_states = part + 1 == parts_of(i) ? span.states_per_chunk - parts_of(i) : 0,
          .share = share,
          .narrow = span.narrow};
    });
  });
  work.share_begin = detail::find_share_begins(exec, work);
  return work;
}

}  // namespace trunkline::plan
