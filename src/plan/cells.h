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

TL_INLINE void clip_to_mask(Cell& cell, const Row* rows, int32_t group) {
  const Range seen = seen_by(cell.tokens, rows, cell.rows, group);
  if (seen.size() == cell.tokens.size()) return;
  cell.cost = cell.cost / cell.tokens.size() * seen.size() + 1;
  cell.tokens = seen;
}

struct Column {
  int32_t head_block;
  int32_t row_tile;
};

/// In the queue, the columns that see the most come first, under as many heads at a time as the
/// cache holds. So workers read the same heads together, and the queue ends with small items.
TL_INLINE Column column_at(int32_t index, const Span& span, const Settings& settings) {
  const Shape& shape = settings.shape;
  const int32_t row_tiles = span.row_tiles();
  if (!span.is_queued) return {index / row_tiles, index % row_tiles};
  const int32_t blocks = span.head_blocks(shape);
  const int64_t block_bytes = int64_t{span.tokens.size()} * span.block_heads * shape.kv_bytes();
  const auto together = static_cast<int32_t>(
      clamped<int64_t>(settings.model.cache_bytes / block_bytes * shape.repeats, 1, blocks));
  const int32_t first = index / (together * row_tiles) * together;
  const int32_t count = lesser(together, blocks - first);
  const int32_t within = index - first * row_tiles;
  return {first + within % count, row_tiles - 1 - within / count};
}

struct Cells {
  Cell* each;  ///< null if there is no room for them
  int32_t count;
  int32_t on_axis = 0;  ///< the rest are queued
};

constexpr int kSpanBits = 31;

/// The spans in the order of the axis: shared ones first, the widest foremost. So the compute-bound
/// work falls to the first workers while the others stream, and the slices of the widest span
/// start where shares do. Queued spans follow, the longest foremost. The low kSpanBits of an entry
/// are the span's index.
template <class Executor>
TL_PORTABLE const int64_t* order_spans(Executor& exec, const Forest& forest, const Spans& spans) {
  auto* keys = exec.template allocate<int64_t>(spans.count);
  const auto shared = static_cast<int32_t>(spans.first_of_node[forest.size]);
  exec.for_each(spans.count, [&](int32_t i) {
    const Span& span = spans[i];
    const int64_t rank = span.is_queued ? int64_t{2} * kMaxLength - span.tokens.size() + 1
                                        : kMaxLength - (i < shared ? span.rows.size() : 0);
    keys[i] = rank << kSpanBits | i;
  });
  exec.sort(keys, spans.has_queue ? spans.count : shared);
  return keys;
}

/// Decides whether a span may be cut, and how its items store their states.
TL_INLINE void decide_cuts(Span& span, const Spans& spans, const Forest& forest,
                           const Settings& settings, const Thrift& thrift) {
  // One cut sends all of a span's rows through the merge, and many small cells balance without.
  const bool needs_cuts = spans.shares > 1 && span.columns(settings.shape) <= 4 * spans.shares;
  span.may_cut = !span.is_queued && span.row_tiles() <= thrift.max_cut_row_tiles &&
                 (needs_cuts || settings.forced_splits > 0);
  if (!settings.batch_invariant) return;

  // States merge in order of position, so only those at the start of a row can be merged early.
  const Node& node = forest.nodes[span.node];
  const bool is_of_sinks = span.tokens.begin < settings.mask.sinks;
  const bool starts_rows =
      !is_of_sinks && node.above == kNoNode && (node.children == 0 || span.tokens.begin == 0);
  if (starts_rows && span.column_cost <= spans.share_cost / 8) span.may_cut = false;
  span.chunking = starts_rows && !span.may_cut ? Chunking::folded : Chunking::listed;
}

template <class Executor>
TL_PORTABLE Cells make_cells(Executor& exec, const Forest& forest, const Spans& spans,
                             const Row* rows, const Settings& settings, const Thrift& thrift) {
  const Shape& shape = settings.shape;
  const int64_t* order = order_spans(exec, forest, spans);
  const auto index_at = [&](int32_t place) {
    return static_cast<int32_t>(order[place] & INT32_MAX);
  };
  const int64_t* first = exec.scan(spans.count, [&](int32_t place) {
    Span& span = spans[index_at(place)];
    decide_cuts(span, spans, forest, settings, thrift);
    span.slices = Slices(span, spans.share_cost, settings.forced_splits).count();
    return int64_t{span.slices} * span.columns(shape);
  });
  if (first[spans.count] * spans.gang > settings.limits.cells) return {};

  Cell* cells = exec.template allocate<Cell>(first[spans.count]);
  exec.expand(first, spans.count, [&](int32_t place, int32_t i) {
    const int32_t span_index = index_at(place);
    const Span& span = spans[span_index];
    const Slices slices(span, spans.share_cost, settings.forced_splits);
    const auto index = static_cast<int32_t>(i - first[place]);
    const int32_t columns = span.columns(shape);
    const int32_t slice = index / columns;
    const Column column = column_at(index % columns, span, settings);
    const int32_t head = column.head_block * span.block_heads;
    const int32_t row = span.rows.begin + column.row_tile * span.tile_rows;
    Cell cell{.span = span_index,
              .slice = slice,
              .tokens = slices.tokens(slice),
              .heads = {head, lesser(head + span.block_heads, shape.kv_heads)},
              .rows = {row, lesser(row + span.tile_rows, span.rows.end)},
              .cost = greater<Cost>(slices.cost(slice), 1)};
    clip_to_mask(cell, rows, shape.group());
    cells[i] = cell;
  });
  const int32_t first_queued =
      first_where({spans.has_queue ? 0 : spans.count, spans.count},
                  [&](int32_t place) { return spans[index_at(place)].is_queued; });
  return {cells, static_cast<int32_t>(first[spans.count]),
          static_cast<int32_t>(first[first_queued])};
}

}  // namespace trunkline::plan::detail
