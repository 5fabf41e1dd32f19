// Which keys a query sees. The planner applies the rule; kernels only test its result.
#pragma once

#include "core/portable.h"

namespace trunkline {

/// Small enough that positions can be rounded up to a tile, or subtracted, in 32 bits.
constexpr int32_t kMaxLength = 1 << 30;

struct Mask {
  static constexpr int64_t kUnbounded = int64_t{1} << 32;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;  ///< 0 when causal

  /// `position` is negative for the first queries of a request with more queries than keys.
  TL_INLINE Range visible(int32_t position, int32_t length) const {
    return {static_cast<int32_t>(greater<int64_t>(position - left, 0)),
            static_cast<int32_t>(clamped<int64_t>(position + right + 1, 0, length))};
  }
};

}  // namespace trunkline
