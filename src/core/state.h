// The partial result of attention over some of a row's keys, and the rule that merges such results.
#pragma once

#include "core/portable.h"

namespace trunkline {

/// What a score is worth as an exponent. Scores stay unscaled until the maximum has been taken off
/// them, so the largest weighs exactly 1, and its rivals lose no bits, however large it is.
struct ScoreUnit {
  float log2 = 1.4426950408889634F;
  float natural = 1;
};

/// Until a row has seen a key its maximum is -inf, and -inf - -inf would be NaN.
TL_INLINE float reference_score(float max) { return max == -kInfinity ? 0.0F : max; }

/// How two states add up. The one with the larger maximum keeps its scale.
struct Blend {
  float lesser_weight;
  bool added_is_greater;

  template <class Value>
  TL_INLINE Value operator()(Value kept, Value added) const {
    return (added_is_greater ? kept : added) * lesser_weight + (added_is_greater ? added : kept);
  }
};

/// With weights w = 2^((score - max) unit.log2), a state is `max`, the `sum` of w, and the vector
/// sum of w v. The pair is kept apart, rather than as one log-sum-exp, because a large score leaves
/// too few bits in that to weigh states against each other.
struct alignas(8) Softmax {
  float max = -kInfinity;
  float sum = 0;

  /// An empty state's vector is never read. A NaN sum is not empty, so real NaNs get through.
  TL_INLINE bool empty() const { return sum == 0; }

  /// The merge rule: takes in a state that is not empty, and says how to add the vectors. It needs
  /// no sight of later states, so a run of them may be merged early without changing a bit.
  TL_INLINE Blend add(Softmax other, ScoreUnit unit) {
    const bool rises = other.max > max;
    const float lower = rises ? max : other.max;
    if (rises) max = other.max;
    const Blend blend{__builtin_exp2f((lower - reference_score(max)) * unit.log2), rises};
    sum = blend(sum, other.sum);
    return blend;
  }

  /// Turns the vector into the output.
  TL_INLINE float normalizer() const {
#ifdef __CUDA_ARCH__
    return empty() ? 0.0F : __fdividef(1, sum);  // an exact division calls a subroutine
#else
    return empty() ? 0.0F : 1.0F / sum;
#endif
  }

  TL_INLINE float lse(ScoreUnit unit) const {
    return empty() ? -kInfinity : max * unit.natural + __builtin_logf(sum);
  }
};

}  // namespace trunkline
