// The fixed cuts of a sequence that make a result independent of its batch.
//
// Under `batch_invariant`, each chunk that a row sees gives it one state, and the states merge in
// order of position. Who computes a chunk, and beside which other rows, then cannot matter.
#pragma once

#include "core/portable.h"

namespace trunkline {

struct Chunk {
  int32_t index;
  Range tokens;
};

/// Short chunks cost states, and long ones cost sharing, since only whole chunks are shared. The
/// sum is least for a length that grows as the root of the position: 256 tokens up to 2,048, then
/// twice as many each time the position quadruples.
TL_INLINE constexpr Chunk chunk_at(int32_t position) {
  int tier = 0;
  while (position >> 2 * tier >= 2048) ++tier;
  const int bits = 8 + tier;
  const int32_t begin = position >> bits << bits;
  return {(position >> bits) + (4 << tier) - 4, {begin, begin + (1 << bits)}};
}

static_assert(chunk_at(2047).index + 1 == chunk_at(2048).index &&
              chunk_at(32767).index + 1 == chunk_at(32768).index);

TL_INLINE constexpr int32_t count_chunks(Range tokens) {
  return tokens.empty() ? 0 : chunk_at(tokens.end - 1).index - chunk_at(tokens.begin).index + 1;
}

TL_INLINE constexpr Range whole_chunks_in(Range tokens) {
  return {tokens.begin == 0 ? 0 : chunk_at(tokens.begin - 1).tokens.end,
          chunk_at(tokens.end).tokens.begin};
}

TL_INLINE constexpr int32_t nearest_chunk_edge(int32_t position) {
  const Range chunk = chunk_at(position).tokens;
  return position - chunk.begin < chunk.end - position ? chunk.begin : chunk.end;
}

}  // namespace trunkline
