// The loop in which each warp multiplies its own 16 rows, on mma.sync.
//
// In a narrow item each warp also has a KV head to itself, so a tile has that many times fewer
// tokens. A short private suffix is then a single tile, where a wide item would pad each of its
// heads to 64 rows by a whole stage.
#pragma once

#include "cuda/pipeline/feed.cuh"
#include "cuda/pipeline/mma_products.cuh"

namespace trunkline::cuda {

template <class T, class Config, bool kNarrow>
class MmaLoop {
 public:
  TL_DEVICE MmaLoop(const BlockParams& /*params*/, Feed<Config>& feed,
                    Accumulator<T, Config::kDim>& state, uint32_t thread)
      : feed_(feed), state_(state), warp_(thread / kWarpSize), lane_(thread % kWarpSize) {}

  TL_DEVICE LaneDestinations run(const BlockParams& params) {
    if (!feed_.destinations().is_wanted()) return feed_.sit_out(kTokens);
    do {
      const KvSlot tile = feed_.next_tile(kTokens);
      float s[kTokens / 2] = {};
      add_scores(s, feed_.wait_for_k(tile));
      Config::finish_reading();
      feed_.release_k(tile);

      uint32_t p[kTokens / 4];
      state_.absorb(s, tile.position, params.job);
      state_.apply_dropout(s, tile.position, params.job);
      round_weights<T>(s, p);
      state_.rescale();
      // Held from tile to tile, V's addresses would take the last registers of an sm80 block.
      const uint32_t lane = static_cast<uint32_t>(fresh_thread_index()) % kWarpSize;
      Products::add_values(state_.o, p, feed_.wait_for_v(tile),
                           Products::rows_place(first_kv_row(), lane));
      Config::finish_reading();
      feed_.release_v(tile);
    } while (feed_.has_tile());
    return feed_.finish_with_task();
  }

 private:
  static constexpr int kTokens = Config::tile_tokens(kNarrow);
  using Products = MmaProducts<T, kTokens>;

  TL_DEVICE uint32_t first_kv_row() const { return kNarrow ? warp_ * kTokens : 0; }

  /// S += Q K^T
  TL_DEVICE void add_scores(float (&s)[kTokens / 2], const typename Config::KTile& keys) const {
    Products::add_scores(s, feed_.queries().of_group[feed_.group()],
                         Products::rows_place(warp_ * kWarpRows, lane_), keys,
                         Products::keys_place(first_kv_row(), lane_));
  }

  Feed<Config>& feed_;
  Accumulator<T, Config::kDim>& state_;
  uint32_t warp_;
  uint32_t lane_;
};

}  // namespace trunkline::cuda
