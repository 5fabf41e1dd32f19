// From dot products to masked scores, on a tensor core's accumulator. fragment.cuh gives its
// layout.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/row_task.cuh"

namespace trunkline::cuda {

/// A lane's part of a tile of scores, for the keys from `first_position`.
template <int kCount>
class ScoreTile {
 public:
  TL_DEVICE ScoreTile(float (&s)[kCount], int32_t first_position, const Range (&visible)[2])
      : s_(s), tile_{first_position, first_position + 2 * kCount}, visible_(visible) {}

  /// What a row needs for this is fetched anew for each tile, so that plain attention holds no
  /// registers for it. A row's factor is left out if the caller has `folded` it into the row's
  /// unit.
  TL_DEVICE void apply(const Job& job, const GroupRows& rows, const float (&folded)[2]) {
    const RowId* ids = rows.ids + GroupRows::own();
    const Scoring& scoring = job.problem.scoring;
    if (scoring.has_factor()) {
      multiply<0>(job, ids[0], folded[0]);
      multiply<1>(job, ids[8], folded[1]);
    }
    if (scoring.is_capped) cap();
    if (scoring.slopes.varies()) {
      add_bias<0>(job, ids[0]);
      add_bias<1>(job, ids[8]);
    }
    if (scoring.tree_width > 0) {
      hide_branches<0>(job, ids[0]);
      hide_branches<1>(job, ids[8]);
    }
  }

  /// A select, not a sum: the keys that a row must not see may be NaN.
  TL_DEVICE void mask() {
    if (visible_[0].covers(tile_) && visible_[1].covers(tile_)) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const Range visible = visible_[i / 2 % 2];
      const Range columns{visible.begin - origin(), visible.end - origin()};
      s_[i] = columns.contains(i / 4 * 8 + i % 2) ? s_[i] : -kInfinity;
    }
  }

  template <int kRow>
  TL_DEVICE void multiply(float factor) {
#pragma unroll
    for (int j = 0; j < kPerRow; ++j) score(kRow, j) *= factor;
  }

  /// Scores far from zero are rare. They go first, and are doubled, which keeps them past the
  /// split. With a branch for each case, ptxas would hold the scores twice.
  TL_DEVICE void cap() {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < kCount; ++i) largest = fmaxf(largest, fabsf(s_[i]));
    if (ptx::ballot(largest >= kTanhSplit) != 0) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float decayed = ptx::exp2(-fabsf(s_[i]) * kTanhUnit);
        const float far = tanh_far_from_zero(s_[i], decayed, 2 * ptx::reciprocal(1 + decayed));
        s_[i] = fabsf(s_[i]) < kTanhSplit ? s_[i] : far;
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s_[i] = fabsf(s_[i]) < kTanhSplit ? tanh_near_zero(s_[i]) : s_[i] / 2;
    }
  }

  template <int kRow>
  TL_DEVICE void add_bias(float slope, int32_t own_position) {
    const auto ahead = static_cast<float>(origin() - own_position);
#pragma unroll
    for (int j = 0; j < kPerRow; ++j) {
      score(kRow, j) = fmaf(-slope, fabsf(ahead + static_cast<float>(column(j))), score(kRow, j));
    }
  }

 private:
  static constexpr int kPerRow = kCount / 2;
  static_assert(kPerRow <= 32);

  /// The position of the lane's first key.
  TL_DEVICE int32_t origin() const { return tile_.begin + 2 * (lane_index() % 4); }

  // Of a row's score j.
  TL_DEVICE static constexpr int column(int j) { return j / 2 * 8 + j % 2; }
  TL_DEVICE float& score(int row, int j) { return s_[j / 2 * 4 + 2 * row + j % 2]; }

  template <int kRow>
  TL_DEVICE void multiply(const Job& job, RowId id, float folded) {
    const float factor = id.factor(job);
    multiply<kRow>(factor == folded ? 1.0F : factor);
  }

  template <int kRow>
  TL_DEVICE void add_bias(const Job& job, RowId id) {
    const Query& query = id.query(job);
    add_bias<kRow>(job.problem.scoring.slope(query, id.q_head(job)), query.position);
  }

  template <int kRow>
  TL_DEVICE void hide_branches(const Job& job, RowId id) {
    const Scoring& scoring = job.problem.scoring;
    const Query& query = id.query(job);
    const int32_t root = scoring.tree_root(query);
    if (tile_.end <= root) return;
    uint32_t hidden = 0;
    float instead = -kInfinity;
#pragma unroll 1
    for (int j = 0; j < kPerRow; ++j) {
      const int32_t position = origin() + column(j);
      if (position < root || !visible_[kRow].contains(position)) continue;
      const float verdict = scoring.through_tree(0, query.token, position - root);
      if (verdict != 0) hidden |= 1U << j;
      instead += verdict;
    }
#pragma unroll
    for (int j = 0; j < kPerRow; ++j) {
      if ((hidden >> j & 1) != 0) score(kRow, j) = instead;
    }
  }

  float (&s_)[kCount];
  Range tile_;
  const Range (&visible_)[2];
};

}  // namespace trunkline::cuda
