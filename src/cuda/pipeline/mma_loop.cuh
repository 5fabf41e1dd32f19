// The loop in which each warp multiplies its own 16 rows, on mma.sync.
//
// In a narrow item each warp also has a KV head to itself, so a tile has that many times fewer
// tokens. A short private suffix is then a single tile, where a wide item would pad each of its
// heads to 64 rows by a whole stage.
#pragma once

#include "cuda/pipeline/feed.cuh"
#include "cuda/ptx/mma.cuh"

namespace trunkline::cuda {

template <class T, class Config, bool kNarrow>
class MmaLoop {
 public:
  TL_DEVICE MmaLoop(Feed<Config>& feed, Accumulator<T, Config::kDim>& state, uint32_t thread)
      : feed_(feed), state_(state), warp_(thread / kWarpSize), lane_(thread % kWarpSize) {}

  TL_DEVICE void run(const BlockParams& params) {
    if (!state_.is_wanted()) return sit_out();
    do {
      const KvSlot tile = feed_.next_tile(kTokens);
      float s[kTokens / 2] = {};
      add_scores(s, feed_.wait_for_k(tile));
      Config::finish_reading();
      feed_.release_k(tile);
      if (!feed_.has_tile()) feed_.finish_with_task();

      uint32_t p[kTokens / 4];
      state_.absorb(s, tile.position, params.job.problem);
      state_.round_weights(s, p);
      state_.rescale();
      add_values(p, feed_.wait_for_v(tile));
      Config::finish_reading();
      feed_.release_v(tile);
    } while (feed_.has_tile());
  }

 private:
  using KvTile = typename Config::KvTile;
  static constexpr int kDim = Config::kDim;
  static constexpr int kTokens = Config::tile_tokens(kNarrow);
  static constexpr int kStep = 16;  // each load is of 16 rows by 16 columns

  /// A warp without rows leaves the shared memory's bandwidth to the others. It still waits for
  /// each tile, or it could arrive twice in one phase.
  TL_DEVICE void sit_out() {
    feed_.finish_with_task();
    do {
      const KvSlot tile = feed_.next_tile(kTokens);
      feed_.wait_for_k(tile);
      feed_.release_k(tile);
      feed_.wait_for_v(tile);
      feed_.release_v(tile);
    } while (feed_.has_tile());
  }

  TL_DEVICE uint32_t first_kv_row() const { return kNarrow ? warp_ * kTokens : 0; }

  /// S += Q K^T
  TL_DEVICE void add_scores(float (&s)[kTokens / 2], const KvTile& keys) const {
    const uint32_t q_place = KvTile::place(warp_ * kWarpRows + lane_ % 16, lane_ / 16);
    const uint32_t k_place =
        KvTile::place(first_kv_row() + lane_ / 16 * 8 + lane_ % 8, lane_ / 8 % 2);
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
    const uint32_t v_place = KvTile::place(first_kv_row() + lane_ % 16, lane_ / 16);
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

  Feed<Config>& feed_;
  Accumulator<T, kDim>& state_;
  uint32_t warp_;
  uint32_t lane_;
};

}  // namespace trunkline::cuda
