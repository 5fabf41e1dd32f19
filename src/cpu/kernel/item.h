// What both loops do around their arithmetic: load an item's q, and store its results.
#pragma once

#include "cpu/kernel/panel.h"
#include "cpu/kernel/prefetch.h"
#include "cpu/kernel/scoring.h"
#include "cpu/kernels.h"

namespace trunkline::cpu::TL_ISA {

/// Writes the LSE of one token and head, and calls `write(out, from sums to outputs)`.
template <class Write>
TL_INLINE void write_result(const Result& result, int64_t token, int64_t head,
                            const Finished& finished, Write write) {
  with_element(result.dtype, [&, factor = finished.factor]<class T>(T) TL_LAMBDA {
    const Ints is_wanted = splat(factor) != 0;
    write(result.out.at<T>(token, head),
          [=](Floats x) TL_LAMBDA { return where(is_wanted, x * factor); });
  });
  if (result.lse.data != nullptr) *result.lse.at<float>(token, head) = finished.lse();
}

/// Calls `visit(is_of_values, dim, first_band)` on each part of a score: qv.v for a latent, and
/// q.k. In q's operands they lie one after the other, each in whole bands.
template <class Visit>
TL_INLINE void for_each_segment(const Shape& shape, Visit visit) {
  int first_band = 0;
  TL_NO_UNROLL for (int segment = shape.latent ? 0 : 1; segment < 2; ++segment) {
    const int dim = segment == 0 ? shape.v_dim : shape.k_dim();
    visit(segment == 0, dim, first_band);
    first_band += count_bands(dim);
  }
}

TL_INLINE int count_key_bands(const Shape& shape) {
  return count_bands(shape.k_dim()) + (shape.latent ? count_bands(shape.v_dim) : 0);
}

/// One of an item's rows, or one that only pads a vector, which has no `token` and sees nothing.
struct QueryRow {
  const Row* token = nullptr;
  int first_q_head = 0;  ///< under the item's first KV head
  Range visible{};
};

/// Steps through an item's rows, and on past the last.
class RowWalk {
 public:
  RowWalk(const Row* rows, const WorkItem& item, int group, int first)
      : item_(item),
        group_(group),
        left_(item.rows.size() - first),
        member_((item.rows.begin + first) % group),
        token_(left_ > 0 ? rows + (item.rows.begin + first) / group : nullptr) {}

  TL_INLINE QueryRow take() {
    if (left_-- <= 0) return {};
    const QueryRow row{token_, item_.heads.begin * group_ + member_,
                       token_->visible.intersect(item_.tokens)};
    if (++member_ == group_) {
      member_ = 0;
      ++token_;
    }
    return row;
  }

 private:
  const WorkItem& item_;
  int group_;
  int left_;
  int member_;  ///< of the token's group of query heads
  const Row* token_;
};

/// An item's query rows, numbered from 0, under its heads, numbered likewise.
template <class Math>
class ItemRows {
 public:
  ItemRows(const Job& job, const WorkItem& item)
      : job_(job),
        item_(item),
        group_(job.problem.shape.group()),
        q_(job.problem.q, job.problem.shape.q_dtype, job.problem.shape.k_dim()),
        qv_(job.problem.qv, job.problem.shape.q_dtype, job.problem.shape.v_dim),
        out_(job.problem.result.out, job.problem.result.dtype, job.problem.shape.v_dim) {}

  int count() const { return item_.rows.size(); }
  int heads() const { return item_.heads.size(); }

  RowWalk walk_from(int row) const { return {job_.work.rows, item_, group_, row}; }

  struct Sight {
    Range of_all;  ///< a tile within this needs no `LaneMask`
    Range of_any;
  };

  /// Of the rows in `some`.
  Sight sight(Range some) const {
    Sight sight{item_.tokens, {INT32_MAX, 0}};
    const int32_t last = (lesser(item_.rows.begin + some.end, item_.rows.end) - 1) / group_;
    for (int32_t i = (item_.rows.begin + some.begin) / group_; i <= last; ++i) {
      const Range visible = job_.work.rows[i].visible;
      sight.of_all = sight.of_all.intersect(visible);
      if (visible.empty()) continue;
      sight.of_any = {lesser(sight.of_any.begin, visible.begin),
                      greater(sight.of_any.end, visible.end)};
    }
    return sight;
  }

  void set_scoring(LaneScoring& lanes, int lane, const QueryRow& row, int head) const {
    lanes.set(lane, job_.problem.scoring, row.token, q_head(row, head));
  }

  TL_INLINE void fetch_query(const QueryRow& row, int head) const {
    if (row.token == nullptr) return;
    if (job_.problem.shape.latent) qv_.fetch(row.token->token, q_head(row, head));
    q_.fetch(row.token->token, q_head(row, head));
  }

  TL_INLINE void fetch_output(const QueryRow& row, int head) const {
    if (row.token == nullptr || !row.token->is_direct()) return;
    out_.fetch<true>(row.token->token, q_head(row, head));
  }

  /// Whether `Math` can load q as it does K.
  bool is_like_keys() const {
    return job_.problem.shape.q_dtype == job_.problem.shape.kv_dtype && Math::kGain == 1;
  }

  /// One segment of a row of q.
  TL_INLINE const void* query(const QueryRow& row, int head, bool is_of_values) const {
    if (row.token == nullptr) return kZeros<float>;
    return (is_of_values ? qv_ : q_).at(row.token->token, q_head(row, head));
  }

  /// Writes a segment as operands, `stride` vectors from one band to the next.
  TL_INLINE void load_segment(const void* q, int dim, Floats* to, int64_t stride) const {
    if (is_like_keys()) {
      for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
        Math::load_key(static_cast<const typename Math::Element*>(q) + band * kBandDims, dims,
                       to + band * stride);
      });
    } else if constexpr (Math::kPack == 1) {
      convert_segment(q, dim, to, stride);
    }
  }

  /// Stores a row's state for `part` of the item, or its output if it has no other state. `o` is in
  /// the order of `Values`.
  template <class Values>
  void finish(const QueryRow& row, int head, Range part, Softmax softmax, BandedRow o) const {
    if (item_.chunking != Chunking::none && row.visible.intersect(part).empty()) return;
    const Problem& problem = job_.problem;
    const Shape& shape = problem.shape;
    if (row.token->is_direct()) {
      return write_result(
          problem.result, row.token->token, q_head(row, head),
          problem.ending.finish(softmax, problem.scoring, *row.token, q_head(row, head)),
          [&](auto* out, auto normalize)
              TL_LAMBDA { write_row<Values>(o, shape.v_dim, out, normalize); });
    }
    const int64_t state = Workspace::index(
        shape, *row.token, item_.state_of(*row.token, part.begin), q_head(row, head));
    float* stored = job_.workspace.vector(shape, state);
    float to_fold[kMaxVDim];
    const bool folds = is_folded_in(part, row.visible, item_.chunking);
    write_row<Values>(o, shape.v_dim, folds ? to_fold : stored, [](Floats x) { return x; });
    if (!folds) {
      job_.workspace.store(state, item_.spare_states, softmax);
    } else if (!softmax.empty()) {
      const Blend blend = job_.workspace.softmaxes[state].add(softmax, problem.scoring.unit);
      transform(to_fold, stored, shape.v_dim, [&](Floats x, Floats sum) { return blend(sum, x); });
    }
  }

 private:
  /// For a q whose dtype is not the cache's, or is FP8.
  TL_NOINLINE void convert_segment(const void* q, int dim, Floats* to, int64_t stride) const {
    with_any_element(job_.problem.shape.q_dtype, [&]<class T>(T) {
      for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
        Floats x[2];
        Widened<T>::load_key(static_cast<const T*>(q) + band * kBandDims, dims, x);
        LaneOrder<Widened<T>>::undo(x);
        LaneOrder<Math>::apply(x);
        for (int i = 0; i < 2; ++i)
          to[band * stride + i] = x[i] * (Widened<T>::kGain * Math::kGain);
      });
    });
  }

  int q_head(const QueryRow& row, int head) const { return row.first_q_head + head * group_; }

  const Job& job_;
  const WorkItem& item_;
  int group_;
  RowArray q_;
  RowArray qv_;
  RowArray out_;
};

}  // namespace trunkline::cpu::TL_ISA
