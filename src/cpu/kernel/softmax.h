// The running softmax, a vector of scores at a time.
#pragma once

#include "core/state.h"
#include "cpu/kernel/vector.h"

namespace trunkline::cpu::TL_ISA {

/// A `Softmax` in each lane.
struct LaneSoftmax {
  Floats max = splat(-kInfinity);
  Floats sum = {};

  /// Takes in a tile's maximum, and returns the factor by which all earlier weights shrink.
  TL_INLINE Floats raise(Floats tile_max, float unit) {
    const Floats before = max;
    max = TL_ISA::max(max, tile_max);
    const Floats decay = exp2(before - reference(), unit);
    sum *= decay;
    return decay;
  }

  /// What to subtract from a score, as `reference_score` gives it.
  TL_INLINE Floats reference() const { return max == -kInfinity ? Floats{} : max; }
};

}  // namespace trunkline::cpu::TL_ISA
