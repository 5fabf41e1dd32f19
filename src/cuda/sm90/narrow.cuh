// The loop for up to 16 rows under each of up to four KV heads, on mma.sync.
//
// Each warp has a head to itself, so warps exchange nothing, and a tile is a quarter as many tokens
// as a wide one. A short private suffix is then a single tile, where wgmma would pad each of its
// heads to 64 rows by 128 tokens.
#pragma once

#include "cuda/ptx/mma.cuh"
#include "cuda/sm90/feed.cuh"

namespace trunkline::cuda::sm90 {

template <class T, int kDim>
class NarrowLoop {
 public:
  TL_DEVICE NarrowLoop(Feed<kDim>& feed, Accumulator<T, kDim>& state, int warp)
      : feed_(feed), state_(state), warp_(warp) {}

  TL_DEVICE void run(const Problem& problem) {
    do {
      const KvSlot tile = feed_.next_tile(kTokens);
      float s[kTokens / 2] = {};
      add_scores(s, feed_.wait_for_k(tile));
      finish_reading();
      feed_.release_k(tile);
      if (!feed_.has_tile()) feed_.release_task();

      uint32_t p[kTokens / 4];
      state_.absorb(s, tile.position, problem);
      state_.round_weights(s, p);
      state_.rescale();
      add_values(p, feed_.wait_for_v(tile));
      finish_reading();
      feed_.release_v(tile);
    } while (feed_.has_tile());
  }

 private:
  using KvTile = typename Feed<kDim>::KvTile;
  static constexpr int kTokens = tile_tokens(kDim, true);
  static constexpr int kStep = 16;  // each load is of 16 rows by 16 columns

  /// An arrival does not wait for ldmatrix, so without this TMA could overwrite what it is reading.
  TL_DEVICE static void finish_reading() { ptx::fence_async_proxy(); }

  /// S += Q K^T
  TL_DEVICE void add_scores(float (&s)[kTokens / 2], const KvTile& keys) const {
    const uint32_t lane = lane_index();
    const uint32_t q_place = KvTile::place(warp_ * kWarpRows + lane % 16, lane / 16);
    const uint32_t k_place =
        KvTile::place(warp_ * kTokens + lane / 16 * 8 + lane % 8, lane / 8 % 2);
#pragma unroll
    for (int dim = 0; dim < kDim; dim += kStep) {
      uint32_t q[4];
      ptx::load_matrices(q, feed_.q().in_block(q_place, 0, dim));
#pragma unroll
      for (int token = 0; token < kTokens; token += kStep) {
        uint32_t k[4];
        ptx::load_matrices(k, keys.in_block(k_place, token, dim));
        ptx::mma<T>(s + token / 2, q, k);
        ptx::mma<T>(s + token / 2 + 4, q, k + 2);
      }
    }
  }

  /// O += P V
  TL_DEVICE void add_values(const uint32_t (&p)[kTokens / 4], const KvTile& values) const {
    const uint32_t lane = lane_index();
    const uint32_t v_place = KvTile::place(warp_ * kTokens + lane % 16, lane / 16);
#pragma unroll
    for (int token = 0; token < kTokens; token += kStep) {
#pragma unroll
      for (int dim = 0; dim < kDim; dim += kStep) {
        uint32_t v[4];
        ptx::load_matrices_transposed(v, values.in_block(v_place, token, dim));
        ptx::mma<T>(state_.o + dim / 2, p + token / 4, v);
        ptx::mma<T>(state_.o + dim / 2 + 4, p + token / 4, v + 2);
      }
    }
  }

  Feed<kDim>& feed_;
  Accumulator<T, kDim>& state_;
  int warp_;
};

}  // namespace trunkline::cuda::sm90
