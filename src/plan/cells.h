// Lists the cells of the spans: a cell is a chunk of the tokens of one column.
//
// Most spans are one chunk. One with several row tiles is cut into chunks that cost a share each,
// ordered with the row tile innermost. Neighbouring workers then read the same tokens at the same
// time, and all but one of them hit the cache.
#pragma once

#include "core/work.h"
#include "plan/spans.h"

namespace trunkline::plan::detail {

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

}  // namespace trunkline::plan::detail
