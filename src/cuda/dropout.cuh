// Dropout on a tensor core's accumulator. fragment.cuh gives its layout.
//
// One draw serves 8 keys of a query, which lie in several lanes. So the lanes divide the draws and
// exchange the bits, and none is drawn twice. In a result, bit j is for the row's score j.
#pragma once

#include "core/dropout.h"
#include "cuda/elements.cuh"

namespace trunkline::cuda {

struct DropSite {
  int32_t request;
  int32_t q_head;
  int32_t query_position;
  int32_t first_key;  ///< a multiple of 8
};

TL_DEVICE uint32_t draw(const Dropper& dropper, const DropSite& at, int queries_on, int blocks_on) {
  return dropper.kept<uint32_t>(dropper.key(), at.first_key / Dropper::kBlockKeys + blocks_on,
                                at.query_position + queries_on, at.q_head, at.request);
}

/// For a row that is one query, with kKeys columns.
template <int kKeys>
TL_DEVICE uint32_t kept_of_query(const Dropper& dropper, const DropSite& at) {
  const int in_quad = lane_index() % 4;
  uint32_t drawn = 0;
#pragma unroll 1
  for (int round = 0; round * 32 < kKeys; ++round) {
    drawn |= draw(dropper, at, 0, 4 * round + in_quad) << 8 * round;
  }
  uint32_t kept = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    kept |= (ptx::shuffle(drawn, lane_index() - in_quad + i) >> 2 * in_quad & 0x03030303) << 2 * i;
  }
  return kept;
}

/// For a warp whose 16 rows are keys, with kQueries columns. The lower row has the upper 16 bits.
template <int kQueries>
TL_DEVICE uint32_t kept_of_keys(const Dropper& dropper, const DropSite& at) {
  static_assert(kQueries <= 64);
  const int lane = lane_index();
  // A lane's four bytes are for its query and the one 32 on, under each of two blocks of keys.
  constexpr int kByteStep = kQueries <= kWarpSize ? 2 : 1;
  uint32_t drawn = 0;
#pragma unroll 1
  for (int byte = 0; byte < 4; byte += kByteStep) {
    drawn |= draw(dropper, at, byte % 2 * kWarpSize + lane, byte / 2) << 8 * byte;
  }
  uint32_t kept = 0;
#pragma unroll
  for (int j = 0; j < 8; ++j) {
    kept |= (ptx::shuffle(drawn, j / 2 * 8 + lane % 4 * 2 + j % 2) >> lane / 4 & 0x01010101) << j;
  }
  return kept;
}

/// Zeroes those of a row's values that are not `kept`.
template <int kRow, int kCount>
TL_DEVICE void drop(float (&values)[kCount], uint32_t kept) {
#pragma unroll
  for (int j = 0; j < kCount / 2; ++j) {
    if ((kept >> j & 1) == 0) values[j / 2 * 4 + 2 * kRow + j % 2] = 0;
  }
}

}  // namespace trunkline::cuda
