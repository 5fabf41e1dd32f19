// The softmax and the final write, on a tensor core's accumulator.
//
// mma and wgmma lay a warp's 16 rows out alike. Lane l has rows l / 4 and l / 4 + 8, and of each
// eight columns the two from 2 (l % 4). So register i is row i / 2 % 2 of the lane's two, and the
// four lanes of a quad share a row.
#pragma once

#include "cuda/dropout.cuh"
#include "cuda/scoring.cuh"

namespace trunkline::cuda {

TL_DEVICE int first_column() { return 2 * (lane_index() % 4); }

/// An accumulator's registers, rounded in pairs, are the next product's A operand.
template <class T, int kCount>
TL_DEVICE void round_weights(const float (&s)[kCount], uint32_t (&p)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) p[i] = ptx::pack<T>(s[2 * i], s[2 * i + 1]);
}

/// Writes the lane's part of the first `dim` columns of one of its rows.
template <int kRow, int kCount, class Out>
TL_DEVICE void write_row(const float (&values)[kCount], Out* row, int dim, bool is_aligned) {
  using Pair = Packet<Out, 2>;
  Out* to = row + first_column();
#pragma unroll
  for (int column = 0; column < 2 * kCount; column += 8) {
    if (column >= dim) break;
    const int i = column / 2 + 2 * kRow;
    const Pair pair = Pair::round({values[i], values[i + 1]});
    if (is_aligned) {
      *reinterpret_cast<Pair*>(to + column) = pair;
    } else {
      to[column] = pair.elements[0];
      to[column + 1] = pair.elements[1];
    }
  }
}

/// Where a lane's two rows have got to, apart from their vectors.
struct Progress {
  Softmax softmax[2];  ///< the sum is this lane's part, until `store`
  float decay[2] = {};
};

/// The running state of a lane's two rows. `o` is kDim columns wide.
template <class T, int kDim>
class Accumulator {
 public:
  float o[kDim / 2] = {};
  Progress progress;

  Range visible[2];

  /// `rows` must stay as they are until the last `absorb`.
  TL_DEVICE explicit Accumulator(const GroupRows& rows) : rows_(rows) {
    const RowTask* own = rows.tasks + GroupRows::own();
    visible[0] = own[0].visible;
    visible[1] = own[8].visible;
  }

  /// Turns Q K^T, for the tokens from `first_position`, into weights in place.
  /// `o` must then shrink, by `rescale`, before it takes those weights' values.
  template <int kCount>
  TL_DEVICE void absorb(float (&s)[kCount], int32_t first_position, const Job& job) {
    const Scoring& scoring = job.problem.scoring;
    ScoreTile scores(s, first_position, visible);
    if (TL_SELDOM(!scoring.is_plain)) scores.apply(job, rows_, {1, 1});
    scores.mask();
    weigh(s, {scoring.unit.log2, scoring.unit.log2}, 0,
          [](int /*row*/, float before, float of_tile) { return fmaxf(before, of_tile); });
  }

  /// Comes after `absorb`, since a dropped weight still counts in the sum.
  template <int kCount>
  TL_DEVICE void apply_dropout(float (&s)[kCount], int32_t first_position, const Job& job) const {
    if (!TL_SELDOM(job.problem.scoring.dropper.is_on)) return;
    drop_from_row<0>(s, first_position, job);
    drop_from_row<1>(s, first_position, job);
  }

  /// The softmax alone, with a unit for each row, and weights that are 2^`lift` times too large.
  /// `next_max(row, before, of_tile)` gives the score that is to weigh 1.
  template <int kCount, class NextMax>
  TL_DEVICE void weigh(float (&s)[kCount], const float (&units)[2], float lift, NextMax next_max) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      Softmax& softmax = progress.softmax[row];
      const float unit = units[row];
      float max = fmaxf(s[2 * row], s[2 * row + 1]);
#pragma unroll
      for (int i = 2 * row + 4; i < kCount; i += 4) max = fmaxf(max, fmaxf(s[i], s[i + 1]));
      max = fmaxf(max, ptx::shuffle_xor(max, 1));
      max = next_max(row, softmax.max, fmaxf(max, ptx::shuffle_xor(max, 2)));
      const float reference = reference_score(max);
      progress.decay[row] = ptx::exp2((softmax.max - reference) * unit);
      softmax = {max, softmax.sum * progress.decay[row]};
#pragma unroll
      for (int i = 2 * row; i < kCount; i += 4) {
        s[i] = ptx::exp2((s[i] - reference) * unit + lift);
        s[i + 1] = ptx::exp2((s[i + 1] - reference) * unit + lift);
        softmax.sum += s[i] + s[i + 1];
      }
    }
  }

  TL_DEVICE void rescale() {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) o[i] *= progress.decay[i / 2 % 2];
  }

  TL_DEVICE void rescale_and_add(const float (&values)[kDim / 2]) {
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) o[i] = o[i] * progress.decay[i / 2 % 2] + values[i];
  }

  /// Makes an ordinary state of one whose rows had units `factors` times the problem's, and whose
  /// weights were lifted by 1 / `drop`.
  TL_DEVICE void unfold(const float (&factors)[2], float drop) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      progress.softmax[row].max *= factors[row];
      progress.softmax[row].sum *= progress.decay[row] = drop;
    }
    rescale();
  }

  /// Far into a range the maxima seldom rise, so for a wide `o` it pays to ask.
  TL_DEVICE void rescale_if_needed() {
    if (ptx::ballot(progress.decay[0] != 1 || progress.decay[1] != 1) != 0) rescale();
  }

  TL_DEVICE void store(const Job& job, const LaneDestinations& to) {
    store(job, to, 0, [] {});
  }

  /// For warps that divide the columns of the same rows: `o` begins at column `first`, and the warp
  /// with column 0 stores the softmax. `meet` waits for the others, which may still read the old
  /// one.
  template <class Meet>
  TL_DEVICE void store(const Job& job, const LaneDestinations& to, int first, Meet meet) {
    for (Softmax& softmax : progress.softmax) {
      softmax.sum += ptx::shuffle_xor(softmax.sum, 1);
      softmax.sum += ptx::shuffle_xor(softmax.sum, 2);
    }
    if (ptx::ballot(to.of[0].folds() || to.of[1].folds()) != 0) {
      fold<0>(job, to.of[0], first);
      fold<1>(job, to.of[1], first);
      meet();
    }
    store_row<0>(job, to.of[0], to.ids[0], first);
    store_row<1>(job, to.of[1], to.ids[1], first);
  }

 private:
  template <int kRow>
  TL_DEVICE void store_row(const Job& job, Destination to, RowId id, int first) {
    const Softmax softmax = progress.softmax[kRow];
    if (to.is_none()) return;

    const Shape& shape = job.problem.shape;
    const Result& result = job.problem.result;
    const int dim = shape.v_dim - first;
    const bool leads_quad = first + first_column() == 0;
    if (to.is_state()) {
      if (leads_quad) job.workspace.store(to.state(), to.spare_states(), softmax);
      write_row<kRow>(o, job.workspace.vector(shape, to.state()) + first, dim, true);
      return;
    }
    Finished finished = Finished::plain(softmax, job.problem.scoring.unit);
    if (TL_SELDOM(!job.problem.ending.is_plain())) {
      finished =
          job.problem.ending.finish(softmax, job.problem.scoring, id.query(job), to.q_head());
    }
    if (leads_quad && result.lse.data != nullptr) {
      *result.lse.at<float>(to.token(), to.q_head()) = finished.lse();
    }
    // An empty row gives zeros even if a NaN in V has reached it.
    const float factor = finished.factor;
#pragma unroll
    for (int i = 2 * kRow; i < kDim / 2; i += 4) {
      o[i] = factor == 0 ? 0.0F : o[i] * factor;
      o[i + 1] = factor == 0 ? 0.0F : o[i + 1] * factor;
    }
    const auto write_output = [&](auto* out) {
      using Pair = Packet<std::remove_pointer_t<decltype(out)>, 2>;
      write_row<kRow>(o, out, dim, Pair::fits(out));
    };
    if (result.dtype == DType::float32) {
      write_output(result.out.at<float>(to.token(), to.q_head()) + first);
    } else {
      write_output(result.out.at<T>(to.token(), to.q_head()) + first);
    }
  }

  /// Merges the row's stored state into this one.
  template <int kRow>
  TL_DEVICE void fold(const Job& job, Destination to, int first) {
    Softmax& softmax = progress.softmax[kRow];
    Softmax total;
    if (to.folds() && first_column() == 0) total = job.workspace.softmaxes[to.state()];
    const int leader = lane_index() / 4 * 4;
    total = {ptx::shuffle(total.max, leader), ptx::shuffle(total.sum, leader)};
    if (!to.folds()) return;

    const Blend blend = softmax.empty() ? Blend{} : total.add(softmax, job.problem.scoring.unit);
    softmax = total;
    const float* stored =
        job.workspace.vector(job.problem.shape, to.state()) + first + first_column();
#pragma unroll
    for (int column = 0; column < kDim; column += 8) {
      if (first + column >= job.problem.shape.v_dim) break;
      const auto pair = *reinterpret_cast<const Packet<float, 2>*>(stored + column);
      const int i = column / 2 + 2 * kRow;
      o[i] = blend(pair[0], o[i]);
      o[i + 1] = blend(pair[1], o[i + 1]);
    }
  }

  template <int kRow, int kCount>
  TL_DEVICE void drop_from_row(float (&s)[kCount], int32_t first_position, const Job& job) const {
    const RowId id = rows_.ids[GroupRows::own() + 8 * kRow];
    const Query& query = id.query(job);
    drop<kRow>(s, kept_of_query<2 * kCount>(
                      job.problem.scoring.dropper,
                      {query.request, id.q_head(job), query.position, first_position}));
  }

  const GroupRows& rows_;
};

}  // namespace trunkline::cuda
