// The partial result of attention over some of a row's keys, and the rule that merges such results.
#pragma once

#include "core/portable.h"

namespace trunkline {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;

/// What scores are measured against. Until a row has seen a key its maximum is -inf, and
/// -inf - -inf would be NaN.
TL_INLINE float reference_score(float max) { return max == -kInfinity ? 0.0F : max; }

/// With scores s in base 2, a state is `max`, `sum` = sum of 2^(s - max), and the vector
/// sum of 2^(s - max) v. The pair is kept apart, rather than as one log-sum-exp, because a large
/// score leaves too few bits in that to weigh states against each other.
struct alignas(8) Softmax {
  float max = -kInfinity;
  float sum = 0;

  /// An empty state's vector is never read. A NaN sum is not empty, so real NaNs get through.
  TL_INLINE bool empty() const { return sum == 0; }

  /// Turns the vector into the output.
  TL_INLINE float normalizer() const { return empty() ? 0.0F : 1.0F / sum; }

  /// In natural log; `log2_per_unit` is as in `Merge`.
  TL_INLINE float lse(float log2_per_unit = 1) const {
    if (empty()) return -kInfinity;
    return (log2_per_unit == 1 ? max * kLn2 : max) + __builtin_logf(sum);
  }
};

/// The merge rule, for the states of one row. `States` has:
///   count()        how many there are
///   softmax(i)     state i's `Softmax`
///   kLog2PerUnit   1 if their maxima are in base 2, kLog2E if in base e
/// The output is the sum of weight(i) x vector i, in order, skipping empty states, x normalizer().
/// kBatch states are read at once, for a device that must overlap the loads' latencies.
template <class States, int kBatch = 1>
class Merge {
 public:
  TL_INLINE explicit Merge(const States& states) {
    for (int64_t first = 0; first < states.count(); first += kBatch) {
      for (int i = 0; i < kBatch; ++i) {
        const Softmax state = states.softmax(lesser(first + i, states.count() - 1));
        total_.max = greater(total_.max, state.max);
      }
    }
  }

  /// Adds a state that is not empty, and returns the weight of its vector.
  TL_INLINE float add(Softmax state) {
    const float exponent = (state.max - reference_score(total_.max)) * States::kLog2PerUnit;
    const float weight = __builtin_exp2f(exponent);
    total_.sum += weight * state.sum;
    return weight;
  }

  TL_INLINE float normalizer() const { return total_.normalizer(); }
  TL_INLINE float lse() const { return total_.lse(States::kLog2PerUnit); }

 private:
  Softmax total_;
};

}  // namespace trunkline
