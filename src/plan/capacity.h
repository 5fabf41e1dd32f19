// How much memory a plan needs, from sizes alone.
#pragma once

#include "core/chunk.h"
#include "plan/settings.h"

namespace trunkline::plan {

/// The size of a batch, or of the largest that a plan takes.
struct Extent {
  int64_t requests = 0;
  int64_t query_tokens = 0;
  int64_t table_entries = 0;

  /// As the planner counts, with each `Part` a request.
  Extent of_parts(const Mask& mask) const {
    const int64_t parts = mask.parts();
    return {requests * parts, query_tokens * parts, table_entries + requests * (parts - 1)};
  }

  friend bool operator==(const Extent&, const Extent&) = default;
};

/// Per query head. This is a budget, not a bound: ample for real batches, and the same on every
/// device, so that a caller can size a workspace anywhere. It ignores `settings.model`.
inline int64_t state_budget(const Extent& extent, const Settings& settings) {
  constexpr int64_t kWorkers = 160;
  const int64_t tile_rows = settings.shape.latent ? 64 : 128;
  // A batch larger than these has so many rows on each range that deep sharing adds little.
  constexpr int64_t kMaxRequests = 4096;
  constexpr int64_t kMaxTokens = 8192;
  constexpr int64_t kMaxTokensPerRequest = 32;
  // With more vectors than this over all chunks, a range has enough rows to go uncut.
  const int64_t max_chunk_vectors = settings.shape.latent ? 1 << 19 : 1 << 20;

  const Shape& shape = settings.shape;
  const int64_t tokens = extent.query_tokens;
  const int64_t requests = lesser(lesser(extent.requests, tokens), kMaxRequests);
  if (requests == 0) return 0;
  const int64_t columns = lesser<int64_t>(extent.table_entries / extent.requests, kMaxLength);
  const Range mean_row{
      0, static_cast<int32_t>(lesser<int64_t>(columns * shape.page_size, kMaxLength))};

  // Each worker's share may begin and end inside a range, with a tile of rows.
  const int64_t cuts_per_row = 2 * kWorkers / shape.kv_heads + 16;
  const int64_t rows_at_cuts = ceil_div(3 * kWorkers * tile_rows, shape.q_heads);
  int64_t states = lesser(tokens * cuts_per_row, rows_at_cuts);
  // A query's own range and one shared level, and about six more levels for a decoding request.
  const int64_t for_sharing =
      2 * lesser(lesser(tokens, kMaxTokens), requests * kMaxTokensPerRequest) +
      (settings.share ? 6 * requests : 0);
  // A latent's states are large, and with many heads it gains little from sharing.
  states += shape.latent ? lesser<int64_t>(for_sharing, (1 << 17) / shape.q_heads) : for_sharing;

  if (settings.forced_splits > 0) {
    const int64_t splits = lesser(settings.forced_splits, mean_row.end / kTileAlignment + 2);
    states += (tokens + (settings.share ? 2 * requests : 0)) * splits;
  }
  if (settings.batch_invariant) {
    const int64_t cut_rows = lesser(tokens, greater(requests, rows_at_cuts / 2));
    states += tokens + lesser(cut_rows * count_chunks(mean_row), max_chunk_vectors / shape.q_heads);
  }
  if (settings.mask.parts() > 1) {
    const auto sinks = static_cast<int32_t>(lesser<int64_t>(
        settings.mask.sinks, lesser<int64_t>(extent.table_entries, kMaxLength) * shape.page_size));
    states += tokens * (settings.batch_invariant ? count_chunks({0, sinks}) : 2);
    states += (tokens + 2 * requests) * lesser(settings.forced_splits, sinks / kTileAlignment + 2);
    if (settings.share) states += 2 * requests;
  }
  return states;
}

inline Limits limits_for(const Extent& extent, const Settings& settings) {
  const Shape& shape = settings.shape;
  const Extent parts = extent.of_parts(settings.mask);
  const CostModel& model = settings.model;
  const int32_t tile_rows =
      model.least_divided_rows > 0 ? model.least_divided_rows : model.wide.max_rows;
  const int64_t row_tiles =
      parts.query_tokens * shape.group() / tile_rows + lesser(parts.requests, parts.query_tokens);
  // A forest has under two nodes for each leaf, and a node reads up to two ranges.
  const int64_t cells = 4 * row_tiles * shape.kv_heads * greater(settings.forced_splits, 1) +
                        2 * int64_t{model.max_shares()};
  return {.query_tokens = extent.query_tokens,
          .cells = lesser(cells, Limits{}.cells),
          .states = state_budget(extent, settings)};
}

}  // namespace trunkline::plan
