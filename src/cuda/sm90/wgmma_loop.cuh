// The loop for up to 64 rows per warpgroup under one KV head, on wgmma.
#pragma once

#include "cuda/pipeline/feed.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/boxes.cuh"
#include "cuda/sm90/operand.cuh"

namespace trunkline::cuda::sm90 {

/// Left to itself, ptxas hoists the wait for the values above the softmax, and nothing overlaps.
/// It moves nothing across a loop, and this one, on a barrier that has fired, ends at once.
template <int kCount, class Config>
TL_DEVICE void keep_softmax_ahead(float (&s)[kCount], const Feed<Config>& feed,
                                  const KvSlot& tile) {
  ptx::pin(s);
  feed.wait_for_v(tile);
}

template <class T, class Config>
class WgmmaLoop {
 public:
  TL_DEVICE WgmmaLoop(const Params& params, Feed<Config>& feed, Accumulator<T, Config::kDim>& state,
                      uint32_t /*thread*/)
      : feed_(feed), state_(state), fence_(params, feed) {}

  /// One tile's softmax runs while the tensor cores multiply the values of the tile before.
  TL_DEVICE LaneDestinations run(const Params& params) {
    ptx::fence_async_proxy();  // Q was gathered
    KvSlot tile = feed_.next_tile(kTokens);
    start_scores(tile);
    finish_scores<0>(tile);
    state_.absorb(s_, tile.position, params.job);
    state_.apply_dropout(s_, tile.position, params.job);
    round_weights<T>(s_, p_);

    while (feed_.has_tile()) {
      const KvSlot next = feed_.next_tile(kTokens);
      start_scores(next);
      start_values(tile);
      finish_scores<1>(next);
      state_.absorb(s_, next.position, params.job);
      keep_softmax_ahead(s_, feed_, tile);
      finish_values(tile);
      state_.rescale();
      state_.apply_dropout(s_, next.position, params.job);
      round_weights<T>(s_, p_);
      tile = next;
    }

    const LaneDestinations to = feed_.finish_with_task();
    start_values(tile);
    finish_values(tile);
    return to;
  }

 private:
  static constexpr int kDim = Config::kDim;
  static constexpr int kTokens = Config::tile_tokens(false);

  /// S = Q K^T
  TL_DEVICE void start_scores(const KvSlot& tile) {
    const Operand q(feed_.queries().of_group[feed_.group()]);
    const Operand k(feed_.wait_for_k(tile));
    fence_.before_reading(tile.position, kTokens);
    sm90::start_scores<T>(s_, q, k);
  }

  template <int kLaterBatches>
  TL_DEVICE void finish_scores(const KvSlot& tile) {
    ptx::wgmma_wait<kLaterBatches>();
    ptx::pin(s_);
    feed_.release_k(tile);
  }

  /// O += P V
  TL_DEVICE void start_values(const KvSlot& tile) {
    const Operand v(feed_.wait_for_v(tile));
    fence_.before_reading(tile.position, kTokens);
    start_adding_values<T>(state_.o, p_, v, 0);
  }

  TL_DEVICE void finish_values(const KvSlot& tile) {
    ptx::wgmma_wait<0>();
    ptx::pin(state_.o);
    feed_.release_v(tile);
  }

  Feed<Config>& feed_;
  Accumulator<T, kDim>& state_;
  GatherFence fence_;
  float s_[kTokens / 2];
  uint32_t p_[kTokens / 4];
};

}  // namespace trunkline::cuda::sm90
