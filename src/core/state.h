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

/// With weights w = 2^((score - max) unit.log2), a state is `max`, the `sum` of w, and the vector
/// sum of w v. The pair is kept apart, rather than as one log-sum-exp, because a large score leaves
/// too few bits in that to weigh states against each other.
struct alignas(8) Softmax {
  float max = -kInfinity;
  float sum = 0;

  /// An empty state's vector is never read. A NaN sum is not empty, so real NaNs get through.
  TL_INLINE bool empty() const { return sum == 0; }

  /// Turns the vector into the output.
  TL_INLINE float normalizer() const { return empty() ? 0.0F : 1.0F / sum; }

  TL_INLINE float lse(ScoreUnit unit) const {
    return empty() ? -kInfinity : max * unit.natural + __builtin_logf(sum);
  }
};

/// The merge rule, for the states of one row. `States` has `count()`, `softmax(i)` and `unit()`.
/// The output is the sum, in order, of weight x vector over the states that are not empty, times
/// `normalizer()`. kBatch states are read at once, for a device that must overlap their latencies.
template <int kBatch = 1>
class Merge {
 public:
  template <class States>
  TL_INLINE explicit Merge(const States& states) : unit_(states.unit()) {
    for (int64_t first = 0; first < states.count(); first += kBatch) {
      for (int i = 0; i < kBatch; ++i) {
        const Softmax state = states.softmax(lesser(first + i, states.count() - 1));
        total_.max = greater(total_.max, state.max);
      }
    }
  }

  /// Adds a state that is not empty, and returns the weight of its vector.
  TL_INLINE float add(Softmax state) {
    const float weight = __builtin_exp2f((state.max - reference_score(total_.max)) * unit_.log2);
    total_.sum += weight * state.sum;
    return weight;
  }

  TL_INLINE float normalizer() const { return total_.normalizer(); }
  TL_INLINE float lse() const { return total_.lse(unit_); }

 private:
  ScoreUnit unit_;
  Softmax total_;
};

}  // namespace trunkline
