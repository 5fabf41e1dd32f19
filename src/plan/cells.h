// Lists the cells of the spans: a cell is a slice of the tokens of one column.
//
// Most spans are one slice. One with several row tiles is cut into slices that cost a share each,
// ordered with the row tile innermost. Neighbouring workers then read the same tokens at the same
// time, and all but one of them hit the cache.
#pragma once

#include "core/work.h"
#include "plan/spans.h"

namespace trunkline::plan::detail {

/// Where the slices of a span begin.
class Slices {
 public:
  TL_INLINE Slices(const Span& span, Cost share_cost, int32_t forced_splits)
      : span_(span), cost_(span.column_cost) {
    const int64_t length = count_tiles(span.tokens, span.tile_tokens) * kOneTile;
    int64_t wanted = 1;
    step_ = length;
    if (!span.may_cut) return;
    if (forced_splits > 0) {
      wanted = forced_splits;
      step_ = greater(length / wanted, kOneTile);
      cost_ = span.column_cost / lesser(wanted, length / kOneTile);
    } else if (span.row_tiles() > 1 && span.column_cost > share_cost) {
      // Each slice pays for its start, and the rest of its cost buys tokens.
      const Cost start = lesser(span.start_cost(), share_cost / 2);
      wanted = ceil_div(span.column_cost - start, share_cost);
      const double fraction = static_cast<double>(share_cost - start) /
                              static_cast<double>(span.column_cost - wanted * start);
      step_ = greater(static_cast<int64_t>(static_cast<double>(length) * fraction), kOneTile);
      cost_ = share_cost;
    }
    count_ = static_cast<int32_t>(lesser(wanted, ceil_div(length, step_)));
  }

  TL_INLINE int32_t count() const { return count_; }

  TL_INLINE Range tokens(int32_t slice) const { return {begin(slice), begin(slice + 1)}; }

  TL_INLINE Cost cost(int32_t slice) const {
    if (span_.chunking != Chunking::none) {
      return span_.column_cost / span_.tokens.size() * tokens(slice).size();
    }
    return slice + 1 < count_ ? cost_ : span_.column_cost - cost_ * slice;
  }

 private:
  static constexpr int64_t kOneTile = 256;  // fixed point, so that rounding never adds up

  TL_INLINE int32_t begin(int32_t slice) const {
    if (slice == 0) return span_.tokens.begin;
    if (slice == count_) return span_.tokens.end;
    return span_.cut_after(static_cast<int32_t>(slice * step_ / kOneTile), span_.tokens);
  }

  const Span& span_;
  Cost cost_;
  int64_t step_ = 0;
  int32_t count_ = 1;
};

struct Cell {
  int32_t span;
  int32_t slice;
  Range tokens;  ///< may be empty, where both ends have moved to one edge of a chunk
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

struct Cells {
  Cell* each;  ///< null if there is no room for them
  int32_t count;
};

/// The spans in the order of the axis: shared ones first, the widest foremost. So the compute-bound
/// work falls to the first workers while the others stream, and the slices of the widest span
/// start where shares do. The low half of an entry is the span's index.
template <class Executor>
TL_PORTABLE const int64_t* order_spans(Executor& exec, const Forest& forest, const Spans& spans) {
  auto* keys = exec.template allocate<int64_t>(spans.count);
  exec.for_each(spans.count,
                [&](int32_t i) { keys[i] = (kMaxQueryHeads - spans[i].rows.size()) << 32 | i; });
  exec.sort(keys, static_cast<int32_t>(spans.first_of_node[forest.size]));
  return keys;
}

/// Decides whether a span may be cut, and how its items store their states.
TL_INLINE void decide_cuts(Span& span, const Spans& spans, const Forest& forest,
                           const Settings& settings, const Thrift& thrift) {
  // One cut sends all of a span's rows through the merge, and many small cells balance without.
  const bool needs_cuts = spans.shares > 1 && span.columns(settings.shape) <= 4 * spans.shares;
  span.may_cut =
      span.row_tiles() <= thrift.max_cut_row_tiles && (needs_cuts || settings.forced_splits > 0);
  if (!settings.batch_invariant) return;

  // States merge in order of position, so only those at the start of a row can be merged early.
  const Node& node = forest.nodes[span.node];
  const bool starts_rows = node.above == kNoNode && (node.children == 0 || span.tokens.begin == 0);
  if (starts_rows && span.column_cost <= spans.share_cost / 8) span.may_cut = false;
  span.chunking = starts_rows && !span.may_cut ? Chunking::folded : Chunking::listed;
}

template <class Executor>
TL_PORTABLE Cells make_cells(Executor& exec, const Forest& forest, const Spans& spans,
                             const Row* rows, const Settings& settings, const Thrift& thrift) {
  const Shape& shape = settings.shape;
  const int64_t* order = order_spans(exec, forest, spans);
  const int64_t* first = exec.scan(spans.count, [&](int32_t place) {
    Span& span = spans[static_cast<int32_t>(order[place])];
    decide_cuts(span, spans, forest, settings, thrift);
    span.slices = Slices(span, spans.share_cost, settings.forced_splits).count();
    return int64_t{span.slices} * span.columns(shape);
  });
  if (first[spans.count] * spans.gang > settings.limits.cells) return {};

  Cell* cells = exec.template allocate<Cell>(first[spans.count]);
  exec.expand(first, spans.count, [&](int32_t place, int32_t i) {
    const auto span_index = static_cast<int32_t>(order[place]);
    const Span& span = spans[span_index];
    const Slices slices(span, spans.share_cost, settings.forced_splits);
    const auto index = static_cast<int32_t>(i - first[place]);
    const int32_t row_tiles = span.row_tiles();
    const int32_t columns = span.columns(shape);
    const int32_t slice = index / columns;
    const int32_t head = index % columns / row_tiles * span.block_heads;
    const int32_t row = span.rows.begin + index % row_tiles * span.tile_rows;
    Cell cell{.span = span_index,
              .slice = slice,
              .tokens = slices.tokens(slice),
              .heads = {head, lesser(head + span.block_heads, shape.kv_heads)},
              .rows = {row, lesser(row + span.tile_rows, span.rows.end)},
              .cost = greater<Cost>(slices.cost(slice), 1)};
    clip_to_mask(cell, rows, shape.group());
    cells[i] = cell;
  });
  return {cells, static_cast<int32_t>(first[spans.count])};
}

}  // namespace trunkline::plan::detail
