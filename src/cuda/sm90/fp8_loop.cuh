// The loop for up to 64 rows per warpgroup on FP8 tensor cores. docs/kernels.md derives it.
//
// Tiles hold the bytes as they come, so a panel has 128 values. These tensor cores take V only with
// its tokens contiguous, so the loader transposes it, from the first panel of its tile to the
// second.
#pragma once

#include "cuda/pipeline/mma_products.cuh"
#include "cuda/sm90/wgmma_loop.cuh"

namespace trunkline::cuda::sm90 {

constexpr int kFp8Dim = 128;
constexpr int kFp8Tokens = 128;
constexpr int kFp8Step = 32;  // of the axis that one instruction sums over

/// Of each 16 tokens, word c of a transposed row gets 2c, 2c + 1, 2c + 8 and 2c + 9. That is the
/// order in which a lane holds their weights, so those need no exchange between lanes.
TL_DEVICE void transpose_values(Tile<kFp8Tokens, 2 * kPanelColumns>& tile) {
  const int lane = lane_index();
  // Half of the lanes store their odd dim first, so that each store meets every bank once.
  const int first_dim = lane / 4 * 2 + lane / 16;
  const uint32_t first_bytes = lane < 16 ? 0x6420 : 0x7531;
#pragma unroll 1
  for (int token = 0; token < kFp8Tokens; token += kFp8Step) {
#pragma unroll
    for (int packet = 0; packet < 8; packet += 4) {
      uint32_t eights[4][4];  // of tokens, by two dims
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::load_matrices_transposed(eights[i],
                                      tile.packet_at(lane, packet + i) + token * kPanelColumns);
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int sixteen = i % 2;
        const int other = i / 2 % 2;
        const uint32_t* from = eights[i / 4] + 2 * sixteen;
        const uint32_t word = ptx::permute_bytes(from[0], from[1], first_bytes ^ other * 0x1111);
        void* to = tile.packet_at(first_dim ^ other, 8 + token / 16 + sixteen) +
                   (packet + i / 4) * 16 * kPanelColumns + lane % 4 * 2;
        memcpy(__builtin_assume_aligned(to, 4), &word, sizeof word);
      }
    }
  }
}

template <class Config>
class Fp8Loop {
 public:
  TL_DEVICE Fp8Loop(const Params& params, Feed<Config>& feed, uint32_t thread)
      : job_(params.job), feed_(feed), state_(feed.task().rows), fence_(params, feed) {
    hold_queries(thread);
    fold_scales();
  }

  /// The other warpgroup multiplies during this one's softmax.
  TL_DEVICE void run() {
    const Scoring& scoring = job_.problem.scoring;
    do {
      const KvSlot tile = feed_.next_tile(kFp8Tokens);
      const Operand k(feed_.wait_for_k(tile));
      fence_.before_reading(tile.position, kFp8Tokens);
      multiply(q_, k, 0);
      feed_.release_k(tile);

      ScoreTile scores(sums_, tile.position, state_.visible);
      if (TL_SELDOM(!has_folded_)) scores.apply(job_, feed_.task().rows, folded_);
      scores.mask();
      weigh({scoring.unit.log2 * folded_[0], scoring.unit.log2 * folded_[1]});
      uint32_t p[kFp8Tokens / kFp8Step][4];
      round_weights(p);

      // The tensor cores' sums are short, so each tile's is its own, and joins O in fp32.
      multiply(p, Operand(feed_.wait_for_v(tile)), kPanelColumns);
      feed_.release_v(tile);
      state_.rescale_and_add(sums_);
    } while (feed_.has_tile());

    const LaneDestinations to = feed_.finish_with_task();
    state_.unfold(folded_, 1.0F / (1 << kLift));
    state_.store(job_, to);
  }

 private:
  /// Weights are 2^kLift times too large, since FP8 has nothing below 2^-9.
  static constexpr int kLift = 8;

  TL_DEVICE void hold_queries(uint32_t thread) {
    const uint32_t place =
        MmaProducts<Bf16, kMmaStep>::rows_place(thread / kWarpSize * kWarpRows, thread % kWarpSize);
#pragma unroll
    for (int i = 0; i < kFp8Dim / kFp8Step; ++i) {
      ptx::load_matrices(q_[i],
                         feed_.queries().of_group[feed_.group()].in_block(place, 0, i * kMmaStep));
    }
  }

  /// Where scales are all that there is to apply, each row's joins its unit, at no cost per score.
  /// A scale that would not keep the scores' order cannot.
  TL_DEVICE void fold_scales() {
    const Scoring& scoring = job_.problem.scoring;
    has_folded_ = scoring.is_plain;
    if (scoring.is_plain || scoring.is_capped || scoring.slopes.varies() || scoring.tree_width > 0)
      return;
    bool is_left = false;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float factor = feed_.task().rows.ids[GroupRows::own() + 8 * row].factor(job_);
      folded_[row] = factor > 1e-20F ? factor : 1;
      is_left = is_left || folded_[row] != factor;
    }
    has_folded_ = ptx::ballot(is_left) == 0;
  }

  /// Weights count from each tile's own maximum, or behind one high score a long range would round
  /// to nothing. They stay within 2^kMaxFall of the row's, which bounds the growth of the state.
  TL_DEVICE void weigh(const float (&units)[2]) {
    constexpr float kMaxFall = 20;
    state_.weigh(sums_, units, kLift, [&](int row, float before, float of_tile) {
      highest_[row] = fmaxf(highest_[row], of_tile);
      const float lowest = highest_[row] - kMaxFall * ptx::reciprocal(units[row]);
      return of_tile == -kInfinity ? before : fmaxf(of_tile, lowest);
    });
  }

  template <class B>
  TL_DEVICE void multiply(const uint32_t (&a)[4][4], const B& b, int first_column) {
    ptx::pin(sums_);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      ptx::wgmma_fp8(sums_, a[i], b.across_columns(first_column + i * kWgmmaStep), i > 0);
    }
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(sums_);
  }

  TL_DEVICE void round_weights(uint32_t (&p)[4][4]) const {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float* s = sums_ + i / 2 * 8 + i % 2 * 2;
      p[i / 4][i % 4] = ptx::pack_fp8(s[0], s[1], s[4], s[5]);
    }
  }

  const Job& job_;
  Feed<Config>& feed_;
  Accumulator<Bf16, kFp8Dim> state_;
  GatherFence fence_;
  bool has_folded_ = false;
  float folded_[2] = {1, 1};
  float highest_[2] = {-kInfinity, -kInfinity};
  uint32_t q_[kFp8Dim / kFp8Step][4];
  float sums_[64];  // a tile's scores, then its weights, then its values
};

}  // namespace trunkline::cuda::sm90
