// Steps 6 and 7: cut the spans into shares by their cost, and number each row's states.
//
// Cells, each a chunk of a span's column, are laid end to end on an axis of cost. The axis is cut
// into shares, and an item is the part of a cell that lies in one share.
//
// Most spans are one chunk. One with several row tiles is cut into chunks that cost a share each,
// ordered with the row tile innermost. Neighbouring workers then read the same tokens at the same
// time, and all but one of them hit the cache.
#pragma once

#include "core/work.h"
#include "plan/spans.h"

namespace trunkline::plan {

namespace detail {

/// Where the chunks of a span begin.
class Chunks {
 public:
  TL_INLINE Chunks(const Span& span, Cost share_cost, int32_t forced_splits)
      : span_(span), cost_(span.column_cost) {
    const int64_t length = count_tiles(span.tokens, span.tile_tokens) * kOneTile;
    int64_t wanted = 1;
    step_ = length;
    if (forced_splits > 0) {
      wanted = forced_splits;
      step_ = greater(length / wanted, kOneTile);
      cost_ = span.column_cost / lesser(wanted, length / kOneTile);
    } else if (span.row_tiles() > 1 && span.column_cost > share_cost) {
      wanted = ceil_div(span.column_cost - span.fixed_cost, share_cost);
      const double fraction =
          static_cast<double>(share_cost) / static_cast<double>(span.column_cost);
      step_ = greater(static_cast<int64_t>(static_cast<double>(length) * fraction), kOneTile);
      cost_ = share_cost;
    }
    count_ = static_cast<int32_t>(lesser(wanted, ceil_div(length, step_)));
  }

  TL_INLINE int32_t count() const { return count_; }

  TL_INLINE Range tokens(int32_t chunk) const { return {begin(chunk), begin(chunk + 1)}; }

  TL_INLINE Cost cost(int32_t chunk) const {
    return chunk + 1 < count_ ? cost_ : span_.column_cost - cost_ * chunk;
  }

 private:
  static constexpr int64_t kOneTile = 256;  // fixed point, so that rounding never adds up

  TL_INLINE int32_t begin(int32_t chunk) const {
    if (chunk == 0) return span_.tokens.begin;
    if (chunk == count_) return span_.tokens.end;
    return tile_origin(span_.tokens) +
           static_cast<int32_t>(chunk * step_ / kOneTile) * span_.tile_tokens;
  }

  const Span& span_;
  Cost cost_;
  int64_t step_ = 0;
  int32_t count_ = 1;
};

struct Cell {
  int32_t span;
  int32_t chunk;
  Range tokens;
  Range heads;
  Range rows;
  Cost cost;
};

/// Drops the tokens that none of the cell's rows sees, but for one, so that it still gives states.
TL_INLINE void clip_to_mask(Cell& cell, const Row* rows, int32_t group) {
  const Row& first = rows[cell.rows.begin / group];
  const Row& last = rows[(cell.rows.end - 1) / group];
  if (first.request != last.request) return;
  Range seen = cell.tokens.intersect({first.visible.begin, last.visible.end});
  if (seen.size() == cell.tokens.size()) return;
  if (seen.empty()) seen = {cell.tokens.begin, cell.tokens.begin + 1};
  cell.cost = cell.cost / cell.tokens.size() * seen.size() + 1;
  cell.tokens = seen;
}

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

struct Cells {
  Cell* each;
  int32_t count;
};

/// The spans in the order of the axis: shared ones first, the widest foremost. So the compute-bound
/// work falls to the first workers while the others stream, and the chunks of the widest span
/// start where shares do. The low half of an entry is the span's index.
template <class Executor>
TL_PORTABLE const int64_t* order_spans(Executor& exec, const Forest& forest, const Spans& spans) {
  auto* keys = exec.template allocate<int64_t>(spans.count);
  exec.for_each(spans.count,
                [&](int32_t i) { keys[i] = (kMaxQueryHeads - spans[i].rows.size()) << 32 | i; });
  exec.sort(keys, static_cast<int32_t>(spans.first_of_node[forest.size]));
  return keys;
}

template <class Executor>
TL_PORTABLE Cells make_cells(Executor& exec, const Forest& forest, const Spans& spans,
                             const Row* rows, const Shape& shape, int32_t forced_splits) {
  const int64_t* order = order_spans(exec, forest, spans);
  const int64_t* first = exec.scan(spans.count, [&](int32_t place) {
    Span& span = spans[static_cast<int32_t>(order[place])];
    span.chunks = Chunks(span, spans.share_cost, forced_splits).count();
    return int64_t{span.chunks} * span.columns(shape);
  });
  Cell* cells = exec.template allocate<Cell>(first[spans.count]);
  exec.for_each_team(spans.count, [&](int32_t place, const auto& team) {
    const auto i = static_cast<int32_t>(order[place]);
    Span& span = spans[i];
    const Range own{static_cast<int32_t>(first[place]), static_cast<int32_t>(first[place + 1])};
    team.once([&] { span.cells = own; });
    const Chunks chunks(span, spans.share_cost, forced_splits);
    const int32_t row_tiles = span.row_tiles();
    const int32_t columns = span.columns(shape);
    team.for_each(own.size(), [&](int32_t index) {
      const int32_t chunk = index / columns;
      const int32_t head = index % columns / row_tiles * span.block_heads;
      const int32_t row = span.rows.begin + index % row_tiles * span.tile_rows;
      Cell cell{.span = i,
                .chunk = chunk,
                .tokens = chunks.tokens(chunk),
                .heads = {head, lesser(head + span.block_heads, shape.kv_heads)},
                .rows = {row, lesser(row + span.tile_rows, span.rows.end)},
                .cost = greater<Cost>(chunks.cost(chunk), 1)};
      clip_to_mask(cell, rows, shape.group());
      cells[own.begin + index] = cell;
    });
  });
  return {cells, static_cast<int32_t>(first[spans.count])};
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
