// The backward pass's products on wgmma.
#pragma once

#include "cuda/backward/pass.cuh"
#include "cuda/kernels.h"
#include "cuda/sm90/operand.cuh"

namespace trunkline::cuda::sm90 {

template <class T, class Config>
class GroupProducts {
 public:
  using Gradients = gradient::Gradients<Config>;
  using Weights = gradient::Weights<Config>;

  TL_DEVICE GroupProducts(const gradient::PassParams& /*params*/, typename Config::Memory& shared,
                          int warp)
      : shared_(shared), warp_(warp) {}

  /// S = Q K^T and dP = dO V^T, or their transposes
  TL_DEVICE void find_scores(float (&s)[Config::kPassingRows / 2],
                             float (&d_p)[Config::kPassingRows / 2], int stage) const {
    start_dots(s, stage, 0);
    start_dots(d_p, stage, 1);
    ptx::wgmma_wait<0>();
    ptx::pin(s);
    ptx::pin(d_p);
  }

  /// dQ += dS K; or dK += dS^T Q and dV += P^T dO
  TL_DEVICE void add(Gradients& gradients, const Weights& weights, int stage, uint32_t /*step*/,
                     const gradient::Share<Config>& /*share*/,
                     const gradient::Walk<Config>& /*walk*/) const {
    start_adding(gradients, weights, stage);
    finish_adding(gradients);
  }

  TL_DEVICE static void finish(uint32_t /*steps*/) {}

 protected:
  TL_DEVICE int group() const { return warp_ / kGroupWarps; }

  TL_DEVICE void start_adding(Gradients& gradients, const Weights& weights, int stage) const {
    const int first = Config::first_column(group());
    start_adding_values<T>(gradients.first, weights.d_s, Operand(shared_.passing[stage][0]), first);
    if constexpr (Config::kOwnsKeys) {
      start_adding_values<T>(gradients.second, weights.p, Operand(shared_.passing[stage][1]),
                             first);
    }
  }

  TL_DEVICE static void finish_adding(Gradients& gradients) {
    ptx::wgmma_wait<0>();
    ptx::pin(gradients.first);
    if constexpr (Config::kOwnsKeys) ptx::pin(gradients.second);
  }

  typename Config::Memory& shared_;
  int warp_;

 private:
  static_assert(sizeof(typename Config::Memory) <= kSharedBytes);

  TL_DEVICE void start_dots(float (&dots)[Config::kPassingRows / 2], int stage, int operand) const {
    start_scores<T>(dots, Operand(shared_.own[operand][Config::own_tile(group())]),
                    Operand(shared_.passing[stage][operand]));
  }
};

/// dS^T of the block's keys, on its way from both groups to both.
template <class Config>
struct TilesWithScores : gradient::Tiles<Config> {
  static constexpr int kTurns = 3;

  ptx::Barrier d_s_full[kTurns];
  Tile<Config::kOwnRows, Config::kPassingRows> d_s[kTurns];
};

/// For a block of keys that also adds its part of dQ = dS K to sums in global memory, so that no
/// second pass has to find dS again. Each group takes half of the columns, over both groups' keys.
///
/// It does so one step late. The groups can then stay half a step apart, with one multiplying while
/// the other takes exponentials.
template <class T, class Config>
class SummingProducts : public GroupProducts<T, Config> {
 public:
  using Base = GroupProducts<T, Config>;

  /// The feed's barrier, which comes next, also publishes these.
  TL_DEVICE SummingProducts(const gradient::PassParams& params, typename Config::Memory& shared,
                            int warp)
      : Base(params, shared, warp), job_(params.job) {
    if (ptx::thread_index() < kTurns)
      ptx::init(shared.d_s_full[ptx::thread_index()], gradient::kWarps);
  }

  TL_DEVICE void add(typename Base::Gradients& gradients, const typename Base::Weights& weights,
                     int stage, uint32_t step, const gradient::Share<Config>& share,
                     const gradient::Walk<Config>& walk) {
    // This also frees the tile that comes next: a warp shares a step's dS only after the step
    // before, in which it multiplied that tile.
    wait_for_scores_before(step);
    share_scores(weights, step % kTurns);
    float d_q[kColumns / 2];
    start_d_q_before(step, d_q);
    Base::start_adding(gradients, weights, stage);
    ptx::wgmma_wait<2>();  // for dQ, while dK and dV still run
    add_to_sums(d_q);
    Base::finish_adding(gradients);

    const int32_t token = share.token(gradient::Side::queries, walk.position);
    first_row_ = static_cast<int32_t>(job_.row_index(token, walk.q_head(job_.problem, share)));
    rows_ = walk.rows.end - walk.position;
  }

  TL_DEVICE void finish(uint32_t steps) const {
    wait_for_scores_before(steps);
    float d_q[kColumns / 2];
    start_d_q_before(steps, d_q);
    ptx::wgmma_wait<0>();
    add_to_sums(d_q);
  }

 private:
  static constexpr int kTurns = Config::Memory::kTurns;
  static constexpr int kColumns = kSummedDim / 2;
  static_assert(Config::kDim == kSummedDim && Config::kPassingRows == kGroupRows);

  /// Before the first step, this passes at once.
  TL_DEVICE void wait_for_scores_before(uint32_t step) const {
    const uint32_t turn = step + kTurns - 1;
    ptx::wait(this->shared_.d_s_full[turn % kTurns], (turn / kTurns + 1) % 2);
  }

  TL_DEVICE void share_scores(const typename Base::Weights& weights, uint32_t turn) const {
    const int row = this->warp_ * kWarpRows + lane_index() / 4;
#pragma unroll
    for (int i = 0; i < Config::kPassingRows / 4; ++i) {
      uint16_t* packet = this->shared_.d_s[turn].packet_at(row, i / 2) + i % 2 * 8 * kPanelColumns;
      reinterpret_cast<uint32_t*>(packet)[lane_index() % 4] = weights.d_s[i];
    }
    ptx::fence_async_proxy();
    ptx::sync_warp();
    if (lane_index() == 0) ptx::arrive(this->shared_.d_s_full[turn]);
  }

  /// Before the first step it multiplies whatever the tile holds, for no rows: a branch around
  /// wgmma would keep ptxas from overlapping any of them.
  TL_DEVICE void start_d_q_before(uint32_t step, float (&d_q)[kColumns / 2]) const {
    const Operand d_s(this->shared_.d_s[(step + kTurns - 1) % kTurns]);
    const Operand<kGroupRows, kSummedDim> keys[] = {Operand(this->shared_.own[0][0]),
                                                    Operand(this->shared_.own[0][1])};
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < Config::kOwnRows; key += kWgmmaStep) {
      ptx::wgmma_across_rows<T>(
          d_q, d_s.across_rows(key, 0),
          keys[key / kGroupRows].across_rows(key % kGroupRows, this->group() * kColumns), key > 0);
    }
    ptx::wgmma_commit();
  }

  TL_DEVICE void add_to_sums(float (&d_q)[kColumns / 2]) const {
    ptx::pin(d_q);
    const int row = this->warp_ % kGroupWarps * kWarpRows + lane_index() / 4;
    float* to = job_.d_q_sums + int64_t{first_row_ + row} * kSummedDim + this->group() * kColumns +
                lane_index() % 4 * 4;
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 8) {
#pragma unroll
      for (int lower = 0; lower < 2; ++lower) {
        const float* from = d_q + i + 2 * lower;
        ptx::add_to_global(to + lower * 8 * kSummedDim + 2 * i,
                           {from[0], from[1], from[4], from[5]}, row + 8 * lower < rows_);
      }
    }
  }

  const BackwardJob& job_;
  // The step before's queries, in the sums.
  int32_t first_row_ = 0;
  int32_t rows_ = 0;
};

}  // namespace trunkline::cuda::sm90
