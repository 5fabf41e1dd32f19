// The loop for up to 64 rows per warpgroup under one KV head, on wgmma.
#pragma once

#include "cuda/pipeline/feed.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/boxes.cuh"
#include "cuda/sm90/operand.cuh"

namespace trunkline::cuda::sm90 {

template <class T, class Config>
class WgmmaLoop {
 public:
  TL_DEVICE WgmmaLoop(Feed<Config>& feed, Accumulator<T, Config::kDim>& state, uint32_t /*thread*/)
      : feed_(feed), state_(state) {}

  /// One tile's softmax runs while the tensor cores multiply the values of the tile before.
  TL_DEVICE void run(const Params& params) {
    const Problem& problem = params.job.problem;
    if (params.only_edges_gathered) boxed_ = feed_.part();
    ptx::fence_async_proxy();  // Q was gathered
    KvSlot tile = feed_.next_tile(kTokens);
    start_scores(tile);
    finish_scores<0>(tile);
    state_.absorb(s_, tile.position, problem);
    state_.round_weights(s_, p_);

    while (feed_.has_tile()) {
      const KvSlot next = feed_.next_tile(kTokens);
      start_scores(next);
      start_values(tile);
      finish_scores<1>(next);
      state_.absorb(s_, next.position, problem);
      keep_softmax_ahead(tile);
      finish_values(tile);
      state_.rescale();
      state_.round_weights(s_, p_);
      tile = next;
    }

    feed_.finish_with_task();
    start_values(tile);
    finish_values(tile);
  }

 private:
  static constexpr int kDim = Config::kDim;
  static constexpr int kTokens = Config::tile_tokens(false);
  static constexpr int kStep = 16;  // of the axis that one instruction sums over
  static constexpr int kValueColumns = kDim % 128 == 0 ? 128 : 64;

  TL_DEVICE void fence_if_gathered(const KvSlot& tile) const {
    if (!boxed_.covers({tile.position, tile.position + kTokens})) ptx::fence_async_proxy();
  }

  /// S = Q K^T
  TL_DEVICE void start_scores(const KvSlot& tile) {
    const Operand q(feed_.q());
    const Operand k(feed_.wait_for_k(tile));
    fence_if_gathered(tile);
    ptx::wgmma_fence();
#pragma unroll
    for (int dim = 0; dim < kDim; dim += kStep) {
      ptx::wgmma_from_shared<T, kTokens>(s_, q.across_columns(dim), k.across_columns(dim), dim > 0);
    }
    ptx::wgmma_commit();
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
    fence_if_gathered(tile);
    ptx::pin(state_.o);
    ptx::wgmma_fence();
#pragma unroll
    for (int token = 0; token < kTokens; token += kStep) {
#pragma unroll
      for (int column = 0; column < kDim; column += kValueColumns) {
        ptx::wgmma_from_registers<T, kValueColumns>(state_.o + column / 2, p_ + token / 4,
                                                    v.across_rows(token, column));
      }
    }
    ptx::wgmma_commit();
  }

  /// Left to itself, ptxas hoists the wait for the values above the softmax, and nothing overlaps.
  /// It moves nothing across a loop, and this one, on a barrier that has fired, ends at once.
  TL_DEVICE void keep_softmax_ahead(const KvSlot& tile) {
    ptx::pin(s_);
    feed_.wait_for_v(tile);
  }

  TL_DEVICE void finish_values(const KvSlot& tile) {
    ptx::wgmma_wait<0>();
    ptx::pin(state_.o);
    feed_.release_v(tile);
  }

  Feed<Config>& feed_;
  Accumulator<T, kDim>& state_;
  Range boxed_;  // a tile within it has come wholly by TMA
  float s_[kTokens / 2];
  uint32_t p_[kTokens / 4];
};

}  // namespace trunkline::cuda::sm90
