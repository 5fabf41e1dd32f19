// Step 7: cut the spans into shares by their cost.
//
// The cells are laid end to end on an axis of cost. The axis is cut into shares, and an item is the
// part of a cell that lies in one share. The queue counts as one more share, and is never cut.
#pragma once

#include "core/work.h"
#include "plan/cells.h"
#include "plan/rows.h"

namespace trunkline::plan {

namespace detail {

/// Where the axis is cut. Where workers claim shares as they go, the shares shrink towards the end,
/// so that no worker is left alone with a long last one.
struct Axis {
  Cost length;
  int32_t shares;
  bool tapers;
  Cost mean_share;

  TL_INLINE Axis(Cost length, int32_t shares, bool tapers)
      : length(length), shares(shares), tapers(tapers), mean_share(ceil_div(length, shares)) {}

  TL_INLINE Cost end_of(int32_t share) const {
    if (!tapers) return (share + 1) * mean_share;
    const int64_t left = shares - 1 - share;
    return length - length / shares * left / shares * left;
  }

  TL_INLINE int32_t share_at(Cost offset) const {
    if (!tapers) return static_cast<int32_t>(offset / mean_share);
    return first_where({0, shares}, [&](int32_t share) { return offset < end_of(share); });
  }
};

/// Where a cell is cut by a share that ends `offset` into it. A cell begins with the cost of its
/// start, so a share takes some of it only if it can pay for that too.
TL_INLINE int32_t cut_at(Cost offset, const Cell& cell, const Span& span, Cost sliver) {
  const Cost start = lesser(span.start_cost(), cell.cost - 1);
  if (offset - start < sliver || cell.cost - offset < sliver) {
    return 2 * offset < cell.cost + start ? cell.tokens.begin : cell.tokens.end;
  }
  const int32_t tiles = count_tiles(cell.tokens, span.tile_tokens);
  const double fraction =
      static_cast<double>(offset - start) / static_cast<double>(cell.cost - start);
  const int32_t before = (static_cast<int32_t>(2 * fraction * tiles) + 1) / 2;
  return before == tiles ? cell.tokens.end : span.cut_after(before, cell.tokens);
}

/// Where a cell and a share meet. It is an item unless it is empty.
struct Piece {
  int32_t cell;
  int32_t share;
  Range tokens;
};

struct Pieces {
  const Piece* each;
  int32_t count;
  const int64_t* first_of_cell;
  const int64_t* item;  ///< [count + 1]: how many items come before each

  TL_INLINE Range items_of(int32_t cell) const {
    return {static_cast<int32_t>(item[first_of_cell[cell]]),
            static_cast<int32_t>(item[first_of_cell[cell + 1]])};
  }

  TL_INLINE int32_t first_item_of(int32_t share) const {
    const auto is_reached = [&](int32_t i) { return each[i].share >= share; };
    return static_cast<int32_t>(item[first_where({0, count}, is_reached)]);
  }

  /// Where a member's copies of a share's items begin. The members' runs follow each other.
  TL_INLINE int32_t first_copy(int32_t share, int32_t lane, int32_t gang) const {
    const int32_t first = first_item_of(share);
    return first * gang + (lane == 0 ? 0 : lane * (first_item_of(share + 1) - first));
  }
};

template <class Executor>
TL_PORTABLE Pieces cut_cells(Executor& exec, const Cells& cells, const Spans& spans,
                             const Settings& settings) {
  const Cost* starts = exec.scan(cells.on_axis, [&](int32_t i) { return cells.each[i].cost; });
  const Axis axis(starts[cells.on_axis], spans.shares, spans.tapers);
  const int64_t* first = exec.scan(cells.count, [&](int32_t i) {
    return i < cells.on_axis ? axis.share_at(starts[i + 1] - 1) - axis.share_at(starts[i]) + 1 : 1;
  });
  const auto count = static_cast<int32_t>(first[cells.count]);
  Piece* pieces = exec.template allocate<Piece>(count);
  exec.expand(first, cells.count, [&](int32_t i, int32_t piece) {
    const Cell& cell = cells.each[i];
    const Span& span = spans[cell.span];
    if (span.is_queued) {
      pieces[piece] = {i, spans.shares, cell.tokens};
      return;
    }
    // A sliver costs a state for each row, more than the imbalance that it would mend. In a short
    // span that weighs for all columns, since one cut sends all their rows through the merge.
    const Cost of_states =
        span.divided > 0 ? span.fixed_cost * span.columns(settings.shape) / spans.workers : 0;
    const Cost sliver = span.may_cut && settings.forced_splits == 0
                            ? greater(axis.mean_share / 64 + 1, of_states)
                            : cell.cost;
    const auto end_of = [&](int32_t share) {
      return cut_at(axis.end_of(share) - starts[i], cell, span, sliver);
    };
    const auto share = static_cast<int32_t>(axis.share_at(starts[i]) + piece - first[i]);
    pieces[piece] = {
        i, share, {piece == first[i] ? cell.tokens.begin : end_of(share - 1), end_of(share)}};
  });
  return {pieces, count, first,
          exec.scan(count, [&](int32_t i) { return !pieces[i].tokens.empty(); })};
}

template <class Executor>
TL_PORTABLE const WorkItem* list_items(Executor& exec, const Requests& requests,
                                       const Forest& forest, const Spans& spans, const Cells& cells,
                                       const Pieces& pieces) {
  WorkItem* items = exec.keep(&Kept::items, pieces.item[pieces.count] * spans.gang);
  exec.for_each(pieces.count * spans.gang, [&](int32_t copy) {
    const int32_t i = copy / spans.gang;
    const int32_t lane = copy % spans.gang;
    const Piece& piece = pieces.each[i];
    if (piece.tokens.empty()) return;
    const Cell& cell = cells.each[piece.cell];
    const Span& span = spans[cell.span];
    const Range siblings = pieces.items_of(piece.cell);
    const auto index = static_cast<int32_t>(pieces.item[i]);
    const bool has_spares = index + 1 == siblings.end && span.chunking == Chunking::none;
    const int32_t first_row = cell.rows.begin + lane * span.lane_rows;
    const Range rows = cell.rows.intersect({first_row, first_row + span.lane_rows});
    const int32_t offset = spans.gang == 1 ? 0
                                           : pieces.first_copy(piece.share, lane, spans.gang) -
                                                 pieces.first_item_of(piece.share);
    const Request& request = requests.at_rank(forest.nodes[span.node].ranks.begin);
    items[index + offset] = {
        .table = request.table,
        .shift = request.shift,
        .tokens = rows.empty() ? Range{piece.tokens.begin, piece.tokens.begin + 1} : piece.tokens,
        .heads = cell.heads,
        .rows = rows,
        .state = span.first_state + cell.slice * span.states_per_slice + index - siblings.begin,
        .spare_states = has_spares ? span.states_per_slice - siblings.size() : 0,
        .narrow = span.narrow,
        .is_reread = span.rows != rows,
        .chunking = span.chunking};
  });
  return items;
}

template <class Executor>
TL_PORTABLE const int32_t* list_shares(Executor& exec, const Pieces& pieces, const Spans& spans,
                                       int32_t count) {
  int32_t* begins = exec.keep(&Kept::share_begin, count + 1);
  exec.for_each(count + 1, [&](int32_t i) {
    const int32_t member = lesser(i, spans.shares * spans.gang);
    begins[i] = pieces.first_copy(member / spans.gang, member % spans.gang, spans.gang);
  });
  return begins;
}

}  // namespace detail

/// The result has no tally if it would exceed `settings.limits`.
template <class Executor>
TL_PORTABLE Work schedule(Executor& exec, const Requests& requests, const Forest& forest,
                          const Spans& spans, Row* rows, const Settings& settings,
                          const Thrift& thrift) {
  const detail::Cells cells = detail::make_cells(exec, forest, spans, rows, settings, thrift);
  if (cells.each == nullptr) return {};
  const detail::Pieces pieces = detail::cut_cells(exec, cells, spans, settings);
  exec.for_each(cells.count, [&](int32_t i) {
    exec.raise(spans[cells.each[i].span].states_per_slice, pieces.items_of(i).size());
  });

  Tally tally{.is_valid = requests.is_valid,
              .items = static_cast<int32_t>(pieces.item[pieces.count]) * spans.gang,
              .shares = spans.shares * spans.gang,
              .workers = spans.workers,
              .queued = cells.count - cells.on_axis};
  number_states(exec, requests, forest, spans, settings, rows, tally);
  if (tally.states > settings.limits.states) return {};

  const Work work{.tally = exec.keep(&Kept::tally, 1),
                  .rows = rows,
                  .items = detail::list_items(exec, requests, forest, spans, cells, pieces),
                  .share_begin = detail::list_shares(exec, pieces, spans,
                                                     greater(tally.shares, settings.model.workers)),
                  .pages = requests.pages};
  exec.once([&] { *work.tally = tally; });
  return work;
}

}  // namespace trunkline::plan
