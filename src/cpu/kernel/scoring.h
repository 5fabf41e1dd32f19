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

  TL_INLINE Ints contains(Ints positions) const { return (positions >= begin) & (positions < end); }

  /// A select, not a sum: the keys that a row must not see may be NaN.
  TL_INLINE void apply(const ScoreRun& run) const {
    run.update([mask = *this](Floats scores, Ints positions) TL_LAMBDA {
      return mask.contains(positions) != 0 ? scores : splat(-kInfinity);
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
    request_[lane] = own.request;
    q_head_[lane] = q_head;
  }

  TL_NOINLINE void apply(const ScoreRun& run, const Scoring& scoring) const {
    scale_and_cap(run, scoring);
    add_bias(run, scoring);
    if (scoring.tree_width > 0) hide_branches(run, scoring);
  }

  TL_INLINE void scale_and_cap(const ScoreRun& run, const Scoring& scoring) const {
    if (scoring.is_capped) {
      cap(run);
    } else if (scoring.has_factor()) {
      run.update([factor = factor_](Floats dots, Ints) TL_LAMBDA { return dots * factor; });
    }
  }

  TL_INLINE void add_bias(const ScoreRun& run, const Scoring& scoring) const {
    if (scoring.slopes.varies()) {
      run.update([own = position_, slope = slope_](Floats scores, Ints positions) TL_LAMBDA {
        return scores - slope * magnitude(__builtin_convertvector(positions - own, Floats));
      });
    }
  }

  /// `Dropper::kept`, for each lane's block of keys.
  TL_NOINLINE Words kept_in(Words blocks, const Dropper& dropper) const {
    return dropper.kept(dropper.key(), blocks, as<Words>(position_), q_head_, request_,
                        MultiplyLanes{});
  }

  /// A mask of the lanes that keep the key at their position.
  TL_INLINE Ints keeps(Ints positions, const Dropper& dropper) const {
    const auto keys = as<Words>(positions);
    return (kept_in(keys / Dropper::kBlockKeys, dropper) >> keys % Dropper::kBlockKeys & 1) != 0;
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
  Words request_;
  Words q_head_;
};

/// `LaneScoring::keeps` for lanes that all walk the same keys, with one draw for each block.
class KeptRun {
 public:
  KeptRun(const LaneScoring& lanes, const Dropper& dropper) : lanes_(lanes), dropper_(dropper) {}

  TL_INLINE Ints at(uint32_t position) {
    if (const uint32_t block = position / Dropper::kBlockKeys; block != block_) {
      block_ = block;
      bits_ = lanes_.kept_in(Words{} + block, dropper_);
    }
    return (bits_ & 1U << position % Dropper::kBlockKeys) != 0;
  }

 private:
  const LaneScoring& lanes_;
  const Dropper& dropper_;
  uint32_t block_ = UINT32_MAX;
  Words bits_ = {};
};

}  // namespace trunkline::cpu::TL_ISA
