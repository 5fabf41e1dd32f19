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

  Extent grown_for(const Extent& other) const {
    return {greater(requests, other.requests), greater(query_tokens, other.query_tokens),
            greater(table_entries, other.table_entries)};
  }

  friend bool operator==(const Extent&, const Extent&) = default;
};

/// Per query head. This is a budget, not a bound: ample for real batches, and the same on every
/// device, so that a caller can size a workspace anywhere. It ignores `settings.model`.
inline int64_t state_budget(const Extent& extent, const Settings& settings) {
  // Each worker's share may begin and end inside a range, with a tile of rows.
  constexpr int64_t kCutsPerRow = 320;
  constexpr int64_t kVectorsAtCuts = 1 << 16;
  // A batch larger than these has so many rows on each range that deep sharing adds little.
  constexpr int64_t kMaxRequests = 4096;
  constexpr int64_t kMaxTokens = 8192;
  constexpr int64_t kMaxChunks = 48;

  const int64_t tokens = extent.query_tokens;
  const int64_t requests = lesser(lesser(extent.requests, tokens), kMaxRequests);
  int64_t states = lesser(tokens * kCutsPerRow, ceil_div(kVectorsAtCuts, settings.shape.q_heads));
  states += 2 * lesser(tokens, kMaxTokens) + (settings.share ? 6 * requests : 0);
  if (settings.forced_splits > 0) {
    states += (tokens + (settings.share ? 2 * requests : 0)) * settings.forced_splits;
  }
  if (settings.batch_invariant && requests > 0) {
    const int64_t columns = lesser<int64_t>(extent.table_entries / extent.requests, kMaxLength);
    const int64_t length = lesser<int64_t>(columns * settings.shape.page_size, kMaxLength);
    const int64_t chunks = count_chunks({0, static_cast<int32_t>(length)});
    states += tokens + requests * lesser(chunks, kMaxChunks);
  }
  return states;
}

inline Limits limits_for(const Extent& extent, const Settings& settings) {
  const Shape& shape = settings.shape;
  const int64_t row_tiles = extent.query_tokens * shape.group() / settings.model.wide.max_rows +
                            lesser(extent.requests, extent.query_tokens);
  // A forest has under two nodes for each leaf, and a node reads up to two ranges.
  const int64_t cells = 4 * row_tiles * shape.kv_heads * greater(settings.forced_splits, 1) +
                        2 * int64_t{settings.model.max_shares()};
  return {.query_tokens = extent.query_tokens,
          .cells = lesser(cells, Limits{}.cells),
          .states = state_budget(extent, settings)};
}

}  // namespace trunkline::plan
