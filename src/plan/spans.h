// Step 6: turn the chosen nodes into spans, and price them.
//
// A span is the range that one node reads, for all its rows and heads. It is a grid of columns,
// head blocks by row tiles, each of which one of the back end's loops can take.
//
// Where nearly all spans have several row tiles, as with many heads on one latent, workers form
// gangs. A gang is scheduled as one worker with a taller tile, and its members take a lane of the
// rows each. They read the same tokens at the same time, so memory is read once for all of them.
//
// Cutting a short span's tokens would cost more in states than it gains. Where the back end allows,
// its row tiles are made shorter instead.
//
// A prefill has so many columns that they balance without cuts, which would cost a state for every
// row. Its columns are queued whole, and workers take them as they run out of other work.
#pragma once

#include "core/work.h"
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
  Cost column_cost = 0;  ///< of a whole column as one item, if its rows saw all of it
  float mean_seen = 1;   ///< the part of it that a column sees
  float most_seen = 1;
  bool is_queued = false;
  /// Above 0 for a short span: into how many parts to divide each row tile.
  int32_t divided = 0;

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

  /// Of a column that sees the part `seen`.
  TL_INLINE Cost cost_at(float seen) const {
    return seen == 1 ? column_cost
                     : fixed_cost +
                           static_cast<Cost>(static_cast<double>(column_cost - fixed_cost) * seen);
  }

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
  bool has_queue = false;
  int32_t gang = 1;
  int32_t workers = 1;
  int32_t shares = 1;   ///< of gangs
  Cost share_cost = 1;  ///< on average
  bool tapers = false;  ///< there are more shares than workers

  TL_INLINE Span& operator[](int64_t i) const { return each[i]; }
};

namespace detail {

/// Drops the tokens that none of the `packed` rows sees, but for one, so that they still get
/// states.
TL_INLINE Range seen_by(Range tokens, const Row* rows, Range packed, int32_t group) {
  const Row& first = rows[packed.begin / group];
  const Row& last = rows[(packed.end - 1) / group];
  if (last.request != first.request || tokens.empty()) return tokens;
  const Range seen = tokens.intersect({first.visible.begin, last.visible.end});
  return seen.empty() ? Range{tokens.begin, tokens.begin + 1} : seen;
}

/// Spans with many queries for each request are a prefill's.
TL_INLINE bool is_prefill(const Span& span, const Forest& forest, const Shape& shape) {
  constexpr int64_t kLeastQueries = 16;
  return span.rows.size() >= kLeastQueries * shape.group() * forest.nodes[span.node].ranks.size();
}

/// Estimates from a few of a laid-out span's columns what the mask leaves of them.
TL_INLINE void sample_mask(Span& span, const Row* rows, int32_t group) {
  constexpr int kSamples = 5;
  float sum = 0;
  span.most_seen = 0;
  TL_ROLLED for (int64_t i = 0; i < kSamples; ++i) {
    const auto first = static_cast<int32_t>(span.rows.begin + (span.rows.size() - span.tile_rows) *
                                                                  i / (kSamples - 1));
    const Range seen = seen_by(span.tokens, rows, {first, first + span.tile_rows}, group);
    const float part = static_cast<float>(count_tiles(seen, span.tile_tokens)) /
                       static_cast<float>(count_tiles(span.tokens, span.tile_tokens));
    sum += i == 0 || i == kSamples - 1 ? part : 2 * part;
    span.most_seen = greater(span.most_seen, part);
  }
  span.mean_seen = sum / (2 * kSamples - 2);
}

/// Tiles and blocks are made even, so that no column is a sliver.
TL_INLINE void lay_out(Span& span, bool narrow, int32_t gang, const Shape& shape,
                       const CostModel& model) {
  const Loop& loop = narrow ? model.narrow : model.wide;
  const int32_t rows = span.rows.size();
  int32_t lanes = round_up(ceil_div(rows, loop.max_rows), gang);
  if (span.divided > 1) {
    lanes = static_cast<int32_t>(
        clamped<int64_t>(rows / model.least_divided_rows, lanes, int64_t{lanes} * span.divided));
  }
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

/// The largest gang that wastes under a 32nd of the work. A prefill has none.
template <class Executor>
TL_PORTABLE int32_t choose_gang(Executor& exec, const Spans& spans, const CostModel& model) {
  constexpr int64_t kStartTokens = 64;  // about what starting an item costs
  int32_t gang = 2;
  for (; gang <= model.max_gang && model.workers % gang * 32 <= model.workers; gang *= 2) {
    const int64_t excess = exec.sum(spans.count, [&](int32_t i) {
      const int64_t tiles = ceil_div(spans[i].rows.size(), model.wide.max_rows);
      const int64_t tokens = spans[i].tokens.size();
      return 32 * (round_up(tiles, gang) - tiles) * (tokens + kStartTokens) - tiles * tokens;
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
    return span.cost_at(span.mean_seen) * span.columns(shape);
  });
  int64_t shares =
      clamped<int64_t>(total / to_cost(model.min_share_ns), 1, model.max_shares() / spans.gang);
  if (shares > model.workers) {
    // A worker's further shares only even out the load, and each cut costs states.
    const int64_t each = total / to_cost(4 * model.min_share_ns) / model.workers;
    shares = model.workers * clamped<int64_t>(each, 1, model.shares_per_worker);
  }
  spans.shares = static_cast<int32_t>(shares);
  spans.tapers = shares > model.workers;
  spans.share_cost = greater<Cost>(ceil_div(total, shares), 1);
}

/// Marks the priced spans that are short, with how far to divide them. Returns whether any changes.
template <class Executor>
TL_PORTABLE bool divide_short_spans(Executor& exec, const Spans& spans, const Settings& settings) {
  constexpr Cost kStartsInShortColumn = 48;
  if (settings.model.least_divided_rows == 0 || spans.shares == 1 || settings.forced_splits > 0 ||
      settings.batch_invariant)
    return false;
  const Cost wanted = spans.share_cost / 2 + 1;
  exec.for_each(spans.count, [&](int32_t i) {
    Span& span = spans[i];
    if (span.narrow || span.column_cost > kStartsInShortColumn * span.fixed_cost) return;
    span.divided = static_cast<int32_t>(ceil_div(span.cost_at(span.most_seen), wanted));
  });
  return exec.any(spans.count, [&](int32_t i) { return spans[i].divided > 1; });
}

/// Queues the prefills whose columns are small beside a worker's part of the whole. The rest is
/// left to as few workers as can do it in that time, so that memory and arithmetic overlap.
template <class Executor>
TL_PORTABLE void fill_queue(Executor& exec, Spans& spans, const Forest& forest,
                            const Settings& settings) {
  const Shape& shape = settings.shape;
  const Cost per_worker = spans.share_cost * spans.shares / spans.workers;
  const Cost left = exec.sum(spans.count, [&](int32_t i) {
    Span& span = spans[i];
    span.is_queued =
        is_prefill(span, forest, shape) && 8 * span.cost_at(span.most_seen) <= 5 * per_worker;
    return span.is_queued ? 0 : span.cost_at(span.mean_seen) * span.columns(shape);
  });
  spans.has_queue = exec.any(spans.count, [&](int32_t i) { return spans[i].is_queued; });
  if (!spans.has_queue) return;
  // A little short, so that the queue, which balances itself, is what ends last.
  spans.shares = static_cast<int32_t>(
      clamped<int64_t>(ceil_div(left + left / 8, spans.share_cost), 1, spans.shares));
  spans.tapers = false;
  spans.share_cost = greater<Cost>(ceil_div(left, spans.shares), 1);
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
    return span.is_queued ? 0 : span.cost_at(span.mean_seen) * span.columns(shape);
  });
  spans.share_cost = greater<Cost>(ceil_div(total, spans.shares), 1);
}

}  // namespace detail

template <class Executor>
TL_PORTABLE Spans make_spans(Executor& exec, const Forest& forest, const Row* rows,
                             const Settings& settings, bool may_gang) {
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
      const Range queries = forest.rows(forest.nodes[node]);
      spans[next++] = {.node = node,
                       .tokens = forest.own_tokens(forest.nodes[node], side),
                       .rows = {queries.begin * shape.group(), queries.end * shape.group()}};
    }
  });
  const auto is_prefill = [&](int32_t i) { return detail::is_prefill(spans[i], forest, shape); };
  const bool has_prefill = exec.any(spans.count, is_prefill);
  if (may_gang && !has_prefill) spans.gang = detail::choose_gang(exec, spans, model);

  const auto is_cut_too_often = [&](int32_t i) {
    return spans[i].narrow && spans[i].column_cost / spans.share_cost > model.max_narrow_cuts;
  };
  for (bool is_first = true;; is_first = false) {
    exec.for_each(spans.count, [&](int32_t i) {
      // The two loops round differently, and which one a row meets would depend on its batch.
      const bool fits = !settings.batch_invariant && spans[i].rows.size() <= model.narrow.max_rows;
      detail::lay_out(spans[i], fits && (is_first || !is_cut_too_often(i)), spans.gang, shape,
                      model);
      if (is_prefill(i)) detail::sample_mask(spans[i], rows, shape.group());
    });
    detail::price(exec, spans, settings);
    if (!is_first) break;
    const bool divides = detail::divide_short_spans(exec, spans, settings);
    if (!divides && !exec.any(spans.count, is_cut_too_often)) break;
  }
  spans.workers = lesser(spans.shares, model.workers) * spans.gang;
  if (has_prefill && settings.forced_splits == 0) detail::fill_queue(exec, spans, forest, settings);
  if (!settings.batch_invariant) detail::add_cost_of_cuts(exec, spans, shape);
  return spans;
}

}  // namespace trunkline::plan
