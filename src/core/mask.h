// Which keys a query sees. The planner applies the rule; kernels only test its result.
#pragma once

#include "core/portable.h"

namespace trunkline {

/// Small enough that positions can be rounded up to a tile, or subtracted, in 32 bits.
constexpr int32_t kMaxLength = 1 << 30;

/// With sink tokens a query sees two ranges. The planner takes each as a request of its own, so
/// that they are shared, cut and run like any other, and only their states meet.
enum class Part : std::uint8_t { main, sinks };

struct Mask {
  static constexpr int64_t kUnbounded = int64_t{1} << 32;

  int64_t left = kUnbounded;
  int64_t right = kUnbounded;  ///< 0 when causal
  int32_t chunk = 0;           ///< 0: none
  int32_t sinks = 0;           ///< 0 unless `hides_early_keys`

  TL_INLINE bool hides_early_keys() const { return left != kUnbounded || chunk > 0; }
  TL_INLINE int32_t parts() const { return sinks > 0 ? 2 : 1; }

  /// Neither end falls as `position` rises. That is negative for the first queries of a request
  /// with more queries than keys.
  TL_INLINE Range visible(int32_t position, int32_t length, Part part) const {
    int64_t begin = position - left;
    int64_t end = position + right + 1;
    if (chunk > 0) {
      const int32_t first = position < 0 ? -chunk : position / chunk * chunk;
      begin = greater<int64_t>(begin, first);
      end = lesser<int64_t>(end, int64_t{first} + chunk);
    }
    const Range allowed = part == Part::sinks ? Range{0, sinks} : Range{sinks, length};
    return Range{part == Part::sinks ? 0 : static_cast<int32_t>(greater<int64_t>(begin, 0)),
                 static_cast<int32_t>(clamped<int64_t>(end, 0, length))}
        .intersect(allowed);
  }

  /// The other way round: the positions from `first` up to `length` that see a key, in either part.
  TL_INLINE Range viewers(int32_t key, int32_t first, int32_t length) const {
    const int32_t first_of_chunk = chunk > 0 ? key / chunk * chunk : first;
    int64_t end = length;
    if (key >= sinks) end = lesser(end, key + left + 1);
    if (key >= sinks && chunk > 0) end = lesser(end, int64_t{first_of_chunk} + chunk);
    const int64_t begin = greater<int64_t>(key - right, greater(first, first_of_chunk));
    return {static_cast<int32_t>(begin), static_cast<int32_t>(end)};
  }

  friend bool operator==(const Mask&, const Mask&) = default;
};

}  // namespace trunkline
