// Division by a number that the host knows, as a multiplication. A GPU has no divide instruction.
#pragma once

#include <bit>

#include "core/portable.h"

namespace trunkline {

/// Exact for dividends below 2^31.
class Divisor {
 public:
  Divisor() = default;

  explicit Divisor(uint32_t value)
      : value_(value),
        shift_(31 + std::bit_width(value - 1)),
        inverse_(static_cast<uint32_t>(ceil_div(uint64_t{1} << shift_, value))) {}

  TL_INLINE uint32_t value() const { return value_; }

  TL_INLINE uint32_t quotient(uint32_t dividend) const {
    return static_cast<uint32_t>(uint64_t{dividend} * inverse_ >> shift_);
  }

  TL_INLINE uint32_t remainder(uint32_t dividend) const {
    return dividend - quotient(dividend) * value_;
  }

 private:
  uint32_t value_ = 1;
  uint32_t shift_ = 0;
  uint32_t inverse_ = 1;
};

}  // namespace trunkline
