// From dot products to masked scores, a vector at a time.
#pragma once

#include "core/work.h"
#include "cpu/kernel/vector.h"

namespace trunkline::cpu::TL_ISA {

/// Some vectors of scores of the same rows.
struct ScoreRun {
  Floats* first;
  int count;
  int stride;
  Ints positions;  ///< of the first vector's keys
  int step;        ///< from one vector's positions to the next's

  /// Replaces each by `change(scores, positions)`.
  template <class Change>
  TL_INLINE void update(Change change) const {
    for (int i = 0; i < count; ++i)
      first[i * stride] = change(first[i * stride], positions + i * step);
  }
};

/// What the row in each lane sees.
struct LaneMask {
  Ints begin;
  Ints end;

  TL_INLINE void set(int lane, Range visible) {
    begin[lane] = visible.begin;
    end[lane] = visible.end;
  }

  /// A select, not a sum: the keys that a row must not see may be NaN.
  TL_INLINE void apply(const ScoreRun& run) const {
    run.update([from = begin, to = end](Floats scores, Ints positions) TL_LAMBDA {
      return ((positions >= from) & (positions < to)) != 0 ? scores : splat(-kInfinity);
    });
  }
};

/// The `Scoring` of the row in each lane.
class LaneScoring {
 public:
  /// `query` is null for a lane that only pads the vector.
  void set(int lane, const Scoring& scoring, const Query* query, int q_head) {
    const Query own = query == nullptr ? Query{.token = 0} : *query;
    factor_[lane] = own.is_padding() ? 0 : scoring.factor(own, q_head);
    slope_[lane] = own.is_padding() ? 0 : scoring.slope(own, q_head);
    position_[lane] = own.position;
    tree_root_[lane] = scoring.tree_root(own);
    token_[lane] = own.token;
  }

  TL_NOINLINE void apply(const ScoreRun& run, const Scoring& scoring) const {
    if (scoring.is_capped) {
      cap(run);
    } else if (scoring.has_factor()) {
      run.update([factor = factor_](Floats dots, Ints) TL_LAMBDA { return dots * factor; });
    }
    if (scoring.slopes.varies()) {
      run.update([own = position_, slope = slope_](Floats scores, Ints positions) TL_LAMBDA {
        return scores - slope * magnitude(__builtin_convertvector(positions - own, Floats));
      });
    }
    if (scoring.tree_width > 0) hide_branches(run, scoring);
  }

 private:
  TL_INLINE static Floats magnitude(Floats x) { return as<Floats>(as<Words>(x) & 0x7FFFFFFF); }

  TL_INLINE void cap(const ScoreRun& run) const {
    Floats largest = {};
    run.update([&, factor = factor_](Floats dots, Ints) TL_LAMBDA {
      largest = max(largest, magnitude(dots * factor));
      return dots * factor;
    });
    if (max_across<kLanes>(largest)[0] < kTanhSplit) {
      return run.update([](Floats x, Ints) TL_LAMBDA { return tanh_near_zero(x); });
    }
    run.update([](Floats x, Ints) TL_LAMBDA {
      const Floats decayed = exp2(-magnitude(x), kTanhUnit);
      const Floats far = tanh_far_from_zero(x, decayed, 1.0F / (1.0F + decayed));
      return magnitude(x) < kTanhSplit ? tanh_near_zero(x) : far;
    });
  }

  TL_INLINE void hide_branches(const ScoreRun& run, const Scoring& scoring) const {
    for (int lane = 0; lane < kLanes; ++lane) {
      for (int i = run.count - 1; i >= 0; --i) {
        const int32_t position = run.positions[lane] + i * run.step;
        if (position < tree_root_[lane]) break;
        Floats& scores = run.first[i * run.stride];
        scores[lane] =
            scoring.through_tree(scores[lane], token_[lane], position - tree_root_[lane]);
      }
    }
  }

  Floats factor_;
  Floats slope_;
  Ints position_;
  Ints tree_root_;
  Ints token_;
};

}  // namespace trunkline::cpu::TL_ISA
