// Step 6: turn the chosen nodes into spans, and price them.
//
// A span is the range that one node reads, for all its rows and heads. It is a grid of columns,
// head blocks by row tiles, each of which one of the back end's loops can take.
//
// Where nearly all spans have several row tiles, as with many heads on one latent, workers form
// gangs. A gang is scheduled as one worker with a taller tile, and its members take a lane of the
// rows each. They read the same tokens at the same time, so memory is read once for all of them.
#pragma once

#include "plan/forest.h"

namespace trunkline::plan {

/// Whole picoseconds, so that sums and cuts are exact.
using Cost = int64_t;

TL_INLINE Cost to_cost(double ns) { return static_cast<Cost>(ns * 1000) + 1; }

struct Span {
  int32_t node;
  Range tokens;
  Range rows;  ///< packed, as in `WorkItem`

  bool narrow = false;
  int32_t tile_tokens = 0;
  int32_t tile_rows = 0;
  int32_t lane_rows = 0;  ///< of a tile, for each member of a gang
  int32_t block_heads = 0;
  Cost fixed_cost = 0;   ///< of any item of it
  Cost column_cost = 0;  ///< of a whole column as one item

  // Set by cells.h and schedule.h.
  bool may_cut = false;
  Chunking chunking = Chunking::none;
  int32_t slices = 1;
  int32_t states_per_slice = 0;
  int32_t first_state = 0;  ///< among the states of each of its rows

  TL_INLINE int32_t row_tiles() const { return ceil_div(rows.size(), tile_rows); }
  TL_INLINE int32_t head_blocks(const Shape& shape) const {
    return ceil_div(shape.kv_heads, block_heads);
  }
  TL_INLINE int32_t columns(const Shape& shape) const { return row_tiles() * head_blocks(shape); }
  TL_INLINE int32_t states() const { return slices * states_per_slice; }

  /// What an item pays before its first tile. With chunks, starts are spread over the tokens.
  TL_INLINE Cost start_cost() const { return chunking == Chunking::none ? fixed_cost : 0; }

  /// The place for a cut `tiles` tiles into `part`.
  TL_INLINE int32_t cut_after(int32_t tiles, Range part) const {
    const int32_t position = lesser(tile_origin(part) + tiles * tile_tokens, part.end);
    return clamped(chunking == Chunking::none ? position : nearest_chunk_edge(position), part.begin,
                   part.end);
  }
};

struct Spans {
  Span* each = nullptr;
  int32_t count = 0;
  const int64_t* first_of_node = nullptr;  ///< [nodes + 1]
  int32_t gang = 1;
  int32_t shares = 1;   ///< of gangs
  Cost share_cost = 1;  ///< on average
  bool tapers = false;  ///< there are more shares than workers

  TL_INLINE Span& operator[](int64_t i) const { return each[i]; }
};

namespace detail {

/// Tiles and blocks are made even, so that no column is a sliver.
TL_INLINE void lay_out(Span& span, bool narrow, int32_t gang, const Shape& shape,
                       const CostModel& model) {
  const Loop& loop = narrow ? model.narrow : model.wide;
  const int32_t rows = span.rows.size();
  const int32_t lanes = round_up(ceil_div(rows, loop.max_rows), gang);
  span.narrow = narrow;
  span.tile_tokens = loop.tile_tokens;
  span.lane_rows = lesser(rows, round_up(ceil_div(rows, lanes), loop.row_multiple));
  span.tile_rows = lesser(rows, span.lane_rows * gang);
  span.block_heads = ceil_div(shape.kv_heads, ceil_div(shape.kv_heads, loop.max_heads));
  span.fixed_cost = to_cost(model.start_ns(shape, span.lane_rows, span.block_heads));
}

TL_INLINE double column_compute_ns(const Span& span, const Shape& shape, const CostModel& model) {
  const double tokens = 1.0 * count_tiles(span.tokens, span.tile_tokens) * span.tile_tokens;
  return tokens * span.block_heads *
         CostModel::compute_ns(span.narrow ? model.narrow : model.wide, shape, span.lane_rows);
}

/// Row tiles run side by side and meet in the cache, so they split the bytes.
TL_INLINE double column_bytes(const Span& span, const Shape& shape) {
  return 1.0 * span.tokens.size() * span.block_heads * shape.kv_bytes() / span.row_tiles();
}

/// While some workers multiply, the others get their bandwidth. This is the rate at which the
/// memory-bound spans must stream for both kinds to end together, as far as a worker can.
template <class Executor>
TL_PORTABLE double streaming_bytes_per_ns(Executor& exec, const Spans& spans, const Shape& shape,
                                          const CostModel& model) {
  const double crowded = lesser(model.crowded_bytes_per_ns * spans.gang, model.alone_bytes_per_ns);
  const auto total = [&](auto part) {
    return static_cast<double>(exec.sum(spans.count, [&](int32_t i) {
      const double memory_ns = column_bytes(spans[i], shape) / crowded;
      const double compute_ns = column_compute_ns(spans[i], shape, model);
      return to_cost(part(memory_ns, compute_ns) * spans[i].columns(shape));
    }));
  };
  const double streaming =
      total([](double memory, double compute) { return memory > compute ? memory : 0; });
  const double idle =
      total([](double memory, double compute) { return memory > compute ? 0 : compute - memory; });
  if (idle >= streaming) return model.alone_bytes_per_ns;
  return lesser(crowded * streaming / (streaming - idle), model.alone_bytes_per_ns);
}

/// The largest gang that wastes under a 32nd of the work.
template <class Executor>
TL_PORTABLE int32_t choose_gang(Executor& exec, const Spans& spans, const Forest& forest,
                                const Shape& shape, const CostModel& model) {
  int32_t gang = 2;
  for (; gang <= model.max_gang && model.workers % gang * 32 <= model.workers; gang *= 2) {
    const int64_t excess = exec.sum(spans.count, [&](int32_t i) {
      const Span& span = spans[i];
      const int64_t tokens = span.tokens.size();
      const int64_t tiles = ceil_div(span.rows.size(), model.wide.max_rows);
      // In a causal prefill, each lane also reads what only the last one sees.
      const int32_t queries = lesser(span.rows.size(), gang * model.wide.max_rows) / shape.group();
      const int64_t unseen = forest.nodes[span.node].children == 0 ? queries - 1 : 0;
      return 32 * ((round_up(tiles, gang) - tiles) * tokens + tiles * unseen) - tiles * tokens;
    });
    if (excess >= 0) break;
  }
  return gang / 2;
}

/// Prices the spans as they are laid out, and decides how many shares they are worth.
template <class Executor>
TL_PORTABLE void price(Executor& exec, Spans& spans, const Settings& settings) {
  const Shape& shape = settings.shape;
  const CostModel& model = settings.model;
  const double bytes_per_ns = streaming_bytes_per_ns(exec, spans, shape, model);
  const Cost total = exec.sum(spans.count, [&](int32_t i) {
    Span& span = spans[i];
    const int32_t starts = settings.batch_invariant ? count_chunks(span.tokens) : 1;
    const double loop_ns =
        greater(column_compute_ns(span, shape, model), column_bytes(span, shape) / bytes_per_ns);
    span.column_cost = span.fixed_cost * starts + to_cost(loop_ns);
    return span.column_cost * span.columns(shape);
  });
  int64_t shares =
      clamped<int64_t>(total / to_cost(model.min_share_ns), 1, model.max_shares() / spans.gang);
  if (shares > model.workers) shares -= shares % model.workers;
  spans.shares = static_cast<int32_t>(shares);
  spans.tapers = shares > model.workers;
  spans.share_cost = greater<Cost>(ceil_div(total, shares), 1);
}

/// A share mostly begins inside a column, and so pays for one more start than the axis shows. Spans
/// whose starts are dear are stretched to match, so that a share holds less of them.
template <class Executor>
TL_PORTABLE void add_cost_of_cuts(Executor& exec, Spans& spans, const Shape& shape) {
  const auto share = static_cast<double>(spans.share_cost);
  const Cost total = exec.sum(spans.count, [&](int32_t i) {
    Span& span = spans[i];
    const double stretch = lesser(static_cast<double>(span.fixed_cost) / share, 1.0);
    span.column_cost +=
        static_cast<Cost>(static_cast<double>(span.column_cost - span.fixed_cost) * stretch);
    return span.column_cost * span.columns(shape);
  });
  spans.share_cost = greater<Cost>(ceil_div(total, spans.shares), 1);
}

}  // namespace detail

template <class Executor>
TL_PORTABLE Spans make_spans(Executor& exec, const Forest& forest, const Settings& settings,
                             bool may_gang) {
  const Shape& shape = settings.shape;
  const CostModel& model = settings.model;
  const auto reads = [&](int32_t node, int side) {
    return forest.nodes[node].chosen && !forest.own_tokens(forest.nodes[node], side).empty();
  };
  Spans spans;
  spans.first_of_node = exec.scan(forest.node_count(), [&](int32_t node) {
    return (reads(node, 0) ? 1 : 0) + (reads(node, 1) ? 1 : 0);
  });
  spans.count = static_cast<int32_t>(spans.first_of_node[forest.node_count()]);
  spans.each = exec.template allocate<Span>(spans.count);
  exec.for_each(forest.node_count(), [&](int32_t node) {
    int64_t next = spans.first_of_node[node];
    for (int side = 0; side < 2; ++side) {
      if (!reads(node, side)) continue;
      const Range rows = forest.rows(forest.nodes[node]);
      spans[next++] = {.node = node,
                       .tokens = forest.own_tokens(forest.nodes[node], side),
                       .rows = {rows.begin * shape.group(), rows.end * shape.group()}};
    }
  });
  if (may_gang) spans.gang = detail::choose_gang(exec, spans, forest, shape, model);

  const auto is_cut_too_often = [&](int32_t i) {
    return spans[i].narrow && spans[i].column_cost / spans.share_cost > model.max_narrow_cuts;
  };
  for (bool is_first = true;; is_first = false) {
    exec.for_each(spans.count, [&](int32_t i) {
      // The two loops round differently, and which one a row meets would depend on its batch.
      const bool fits = !settings.batch_invariant && spans[i].rows.size() <= model.narrow.max_rows;
      detail::lay_out(spans[i], fits && (is_first || !is_cut_too_often(i)), spans.gang, shape,
                      model);
    });
    detail::price(exec, spans, settings);
    if (!is_first || !exec.any(spans.count, is_cut_too_often)) break;
  }
  if (!settings.batch_invariant) detail::add_cost_of_cuts(exec, spans, shape);
  return spans;
}

}  // namespace trunkline::plan
