// The loop for 64 rows on a latent, on wgmma. docs/kernels.md derives its proportions.
//
// The output is too wide for one warpgroup. The leader scores each tile, does the softmax and keeps
// the first columns. It relays the weights to the follower, which keeps the rest and multiplies
// them while the leader is busy with the next softmax. Warp i of each has the same rows.
#pragma once

#include "cuda/pipeline/mma_products.cuh"
#include "cuda/sm90/wgmma_loop.cuh"

namespace trunkline::cuda::sm90 {

/// One tile's weights on their way from the leader to the follower, as each thread holds them.
template <int kTokens>
class WeightRelay {
 public:
  using Weights = uint32_t[kTokens / 4];

  TL_DEVICE void init(int thread) {
    if (thread >= kGroupWarps) return;
    ptx::init(full_[thread], 1);
    ptx::init(empty_[thread], 1);
  }

  TL_DEVICE void put(uint32_t thread, uint32_t parity, const Weights& p, const Progress& progress) {
    ptx::wait(empty_[thread / kWarpSize], parity ^ 1);
#pragma unroll
    for (int i = 0; i < kTokens / 4; i += 4) {
      weights_[i / 4][thread] = {p[i], p[i + 1], p[i + 2], p[i + 3]};
    }
    progress_[thread] = progress;
  }

  TL_DEVICE void send(uint32_t thread) { arrive(full_, thread); }

  TL_DEVICE void take(uint32_t thread, uint32_t parity, Weights& p, Progress& progress) {
    ptx::wait(full_[thread / kWarpSize], parity);
#pragma unroll
    for (int i = 0; i < kTokens / 4; i += 4) {
      const Packet<uint32_t, 4> packet = weights_[i / 4][thread];
#pragma unroll
      for (int j = 0; j < 4; ++j) p[i + j] = packet.elements[j];
    }
    progress = progress_[thread];
    arrive(empty_, thread);
  }

 private:
  TL_DEVICE static void arrive(ptx::Barrier (&of_warps)[kGroupWarps], uint32_t thread) {
    ptx::sync_warp();
    if (thread % kWarpSize == 0) ptx::arrive(of_warps[thread / kWarpSize]);
  }

  Packet<uint32_t, 4> weights_[kTokens / 16][kGroupThreads];
  Progress progress_[kGroupThreads];
  ptx::Barrier full_[kGroupWarps];
  ptx::Barrier empty_[kGroupWarps];
};

/// What the leader and the follower both do, each for kColumns columns from kFirst.
template <class T, class Config, int kFirst, int kColumns>
class LatentColumns {
 public:
  TL_DEVICE LatentColumns(const Params& params, Feed<Config>& feed, uint32_t thread)
      : params_(params),
        feed_(feed),
        state_(feed.task().rows),
        thread_(thread),
        fence_(params, feed) {}

 protected:
  static constexpr int kTokens = Config::kRows;

  /// O += P V
  TL_DEVICE void start_values(const KvSlot& tile) {
    const Operand v(feed_.wait_for_v(tile));
    // The leader has fenced this tile for its scores.
    if constexpr (kFirst > 0) fence_.before_reading(tile.position, kTokens);
    start_adding_values<T>(state_.o, p_, v, kFirst);
  }

  TL_DEVICE void finish_values(const KvSlot& tile) {
    ptx::wgmma_wait<0>();
    ptx::pin(state_.o);
    feed_.release_v(tile);
  }

  TL_DEVICE void store(const LaneDestinations& to) {
    state_.store(params_.job, to, kFirst, [&] {
      ptx::sync_some(kFirstPairBarrier + static_cast<int>(thread_) / kWarpSize, 2 * kWarpSize);
    });
  }

  const Params& params_;
  Feed<Config>& feed_;
  Accumulator<T, kColumns> state_;
  uint32_t thread_;
  GatherFence fence_;
  uint32_t p_[kTokens / 4];
};

/// Fewer columns leave the leader registers for part of Q, which spares the shared memory.
template <class Config>
constexpr int kLeaderColumns = Config::kDim == 512 ? 192 : 64;

template <class T, class Config>
class LatentLeader : LatentColumns<T, Config, 0, kLeaderColumns<Config>> {
  using Base = LatentColumns<T, Config, 0, kLeaderColumns<Config>>;
  using Base::feed_, Base::fence_, Base::kTokens, Base::p_, Base::state_, Base::thread_;

 public:
  using Base::Base;

  TL_DEVICE void run() {
    const Job& job = this->params_.job;
    hold_queries();
    KvSlot tile = feed_.next_tile(kTokens);
    start_scores(tile);
    finish_scores<0>(tile);
    state_.absorb(s_, tile.position, job);
    put_weights();

    while (feed_.has_tile()) {
      const KvSlot next = feed_.next_tile(kTokens);
      start_scores(next);
      this->start_values(tile);
      finish_scores<1>(next);
      // Only now, so that the follower's product falls into the softmax and not into the scores.
      feed_.relay().send(thread_);
      state_.absorb(s_, next.position, job);
      keep_softmax_ahead(s_, feed_, tile);
      this->finish_values(tile);
      state_.rescale_if_needed();
      put_weights();
      tile = next;
    }

    feed_.relay().send(thread_);
    const LaneDestinations to = feed_.finish_with_task();
    this->start_values(tile);
    this->finish_values(tile);
    this->store(to);
  }

 private:
  static constexpr int kHeldColumns = 176;

  TL_DEVICE void hold_queries() {
    const uint32_t place =
        MmaProducts<T, kTokens>::rows_place(thread_ / kWarpSize * kWarpRows, thread_ % kWarpSize);
#pragma unroll
    for (int column = 0; column < kHeldColumns; column += kWgmmaStep) {
      ptx::load_matrices(held_[column / kWgmmaStep],
                         feed_.queries().wide.qv.in_block(place, 0, column));
    }
    ptx::fence_async_proxy();  // Q was gathered
  }

  /// S = Q K^T + Qv V^T
  TL_DEVICE void start_scores(const KvSlot& tile) {
    const Operand q(feed_.queries().wide.q);
    const Operand qv(feed_.queries().wide.qv);
    const Operand k(feed_.wait_for_k(tile));
    const Operand v(feed_.wait_for_v(tile));
    fence_.before_reading(tile.position, kTokens);
    ptx::wgmma_fence();
#pragma unroll
    for (int column = 0; column < kMaxRopeDim; column += kWgmmaStep) {
      ptx::wgmma_from_shared<T, kTokens>(s_, q.across_columns(column), k.across_columns(column),
                                         column > 0);
    }
#pragma unroll
    for (int column = 0; column < Config::kDim; column += kWgmmaStep) {
      if (column < kHeldColumns) {
        ptx::wgmma_from_registers_by_rows<T, kTokens>(s_, held_[column / kWgmmaStep],
                                                      v.across_columns(column), true);
      } else {
        ptx::wgmma_from_shared<T, kTokens>(s_, qv.across_columns(column), v.across_columns(column),
                                           true);
      }
    }
    ptx::wgmma_commit();
  }

  template <int kLaterBatches>
  TL_DEVICE void finish_scores(const KvSlot& tile) {
    ptx::wgmma_wait<kLaterBatches>();
    ptx::pin(s_);
    feed_.release_k(tile);
  }

  TL_DEVICE void put_weights() {
    round_weights<T>(s_, p_);
    feed_.relay().put(thread_, feed_.next_relay_parity(), p_, state_.progress);
  }

  float s_[kTokens / 2];
  uint32_t held_[kHeldColumns / kWgmmaStep][4];
};

template <class T, class Config>
class LatentFollower
    : LatentColumns<T, Config, kLeaderColumns<Config>, Config::kDim - kLeaderColumns<Config>> {
  using Base =
      LatentColumns<T, Config, kLeaderColumns<Config>, Config::kDim - kLeaderColumns<Config>>;
  using Base::feed_, Base::kTokens, Base::p_, Base::state_, Base::thread_;

 public:
  using Base::Base;

  TL_DEVICE void run() {
    do {
      const KvSlot tile = feed_.next_tile(kTokens);
      feed_.relay().take(thread_, feed_.next_relay_parity(), p_, state_.progress);
      // The weights show that the leader is done with this tile's K and, after the last, with Q.
      feed_.release_k(tile);
      state_.rescale_if_needed();
      this->start_values(tile);
      this->finish_values(tile);
    } while (feed_.has_tile());
    this->store(feed_.finish_with_task());
  }
};

}  // namespace trunkline::cuda::sm90
