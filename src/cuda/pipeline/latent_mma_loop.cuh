// The loop for 16 rows on a latent, on mma.sync.
//
// Each warp of a group has a quarter of the columns, for the scores as well as for the values, and
// keeps its quarter of Qv in registers. The warps add up their parts of the scores in one order, so
// all four get the same softmax and need exchange nothing else.
#pragma once

#include "cuda/pipeline/feed.cuh"
#include "cuda/pipeline/mma_products.cuh"

namespace trunkline::cuda {

template <class T, class Config>
class LatentMmaLoop {
 public:
  TL_DEVICE LatentMmaLoop(Feed<Config>& feed, uint32_t thread)
      : feed_(feed),
        state_(feed.task().rows),
        warp_(thread / kWarpSize),
        lane_(thread % kWarpSize) {}

  TL_DEVICE void run(const BlockParams& params) {
    if (!feed_.destinations().is_wanted()) {
      feed_.sit_out(kTokens);
      return;
    }
    load_queries();
    do {
      const KvSlot tile = feed_.next_tile(kTokens);
      float s[kTokens / 2] = {};
      uint32_t q[4];
      ptx::load_matrices(q, memory().tiles.q.in_block(in_own_rope(rows_place()), 0, 0));
      Products::add_scores(s, q, feed_.wait_for_k(tile), in_own_rope(keys_place()), 0);
      const VTile& latent = feed_.wait_for_v(tile);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        Products::add_scores(s, qv_[i], latent, in_own_columns(keys_place(), kTokens),
                             i * kMmaStep);
      }
      add_up_across_warps(s, tile);

      uint32_t p[kTokens / 4];
      state_.absorb(s, tile.position, params.job);
      round_weights<T>(s, p);
      state_.rescale();
      Products::add_values(state_.o, p, latent, in_own_columns(rows_place(), kTokens));
      Config::finish_reading();
      feed_.release_k(tile);
      feed_.release_v(tile);
    } while (feed_.has_tile());

    state_.store(params.job, feed_.finish_with_task(), static_cast<int>(warp_) * kColumns,
                 [&] { meet(); });
  }

 private:
  using VTile = typename Config::VTile;
  static constexpr int kTokens = Config::kRows;
  static constexpr int kColumns = Config::kDim / kGroupWarps;
  static constexpr int kSteps = kColumns / kMmaStep;
  static_assert(kColumns % kPanelColumns == 0 && kMaxRopeDim == kGroupWarps * kMmaStep);
  using Products = MmaProducts<T, kTokens>;

  TL_DEVICE uint32_t rows_place() const { return Products::rows_place(0, lane_); }
  TL_DEVICE uint32_t keys_place() const { return Products::keys_place(0, lane_); }
  TL_DEVICE uint32_t in_own_rope(uint32_t place) const { return place ^ warp_ * kMmaStep; }
  TL_DEVICE uint32_t in_own_columns(uint32_t place, uint32_t tile_rows) const {
    return place + warp_ * kColumns * tile_rows;
  }

  TL_DEVICE auto& memory() const { return feed_.queries().narrow[feed_.group()]; }
  TL_DEVICE void meet() const { ptx::sync_some(kFirstGroupBarrier + feed_.group(), kGroupThreads); }

  TL_DEVICE void load_queries() {
    const auto& tiles = memory().tiles;
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      ptx::load_matrices(
          qv_[i], tiles.qv.in_block(in_own_columns(rows_place(), kWarpRows), 0, i * kMmaStep));
    }
  }

  TL_DEVICE void add_up_across_warps(float (&s)[kTokens / 2], const KvSlot& tile) const {
    auto& parts = memory().scores[static_cast<uint32_t>(tile.position) / kTokens % 2];
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
      parts[warp_][i / 4][lane_] = {s[i], s[i + 1], s[i + 2], s[i + 3]};
    }
    meet();
#pragma unroll
    for (int i = 0; i < kTokens / 2; i += 4) {
#pragma unroll
      for (int warp = 0; warp < kGroupWarps; ++warp) {
        const Packet<float, 4> part = parts[warp][i / 4][lane_];
#pragma unroll
        for (int j = 0; j < 4; ++j) s[i + j] = warp == 0 ? part[j] : s[i + j] + part[j];
      }
    }
  }

  Feed<Config>& feed_;
  Accumulator<T, kColumns> state_;
  uint32_t warp_;
  uint32_t lane_;
  uint32_t qv_[kSteps][4];
};

}  // namespace trunkline::cuda
