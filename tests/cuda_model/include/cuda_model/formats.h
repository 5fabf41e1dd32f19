// The narrow floating formats, in integer arithmetic: not every host compiler has them.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "core/element.h"

namespace trunkline::cuda_model {

enum class Format { bf16, fp16, e4m3 };

template <class T>
constexpr Format kFormatOf = std::is_same_v<T, Bf16> ? Format::bf16 : Format::fp16;

/// For the 16-bit formats.
inline float decode(Format format, uint16_t bits) {
  if (format == Format::bf16) return std::bit_cast<float>(uint32_t{bits} << 16);
  const uint32_t magnitude = bits & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const uint32_t wide = magnitude < 0x400
                            ? std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F)
                            : (magnitude << 13) + (rebias << 23);
  return std::bit_cast<float>(wide | (bits & 0x8000U) << 16);
}

/// Rounds to nearest even, in a 16-bit format.
inline uint16_t encode(Format format, float value) {
  if (std::isnan(value)) return 0x7FFF;
  const auto drop_bits = [](uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + (bits >> count & 1)) >> count;
  };
  if (format == Format::bf16) return drop_bits(std::bit_cast<uint32_t>(value), 16);
  const uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  const float magnitude = std::fabs(value);
  if (magnitude >= 0x1p16F) return sign | 0x7C00;
  if (magnitude < 0x1p-14F) return sign | std::lrint(magnitude * 0x1p24F);
  return sign | drop_bits(std::bit_cast<uint32_t>(magnitude) - ((127 - 15) << 23), 13);
}

/// E4M3 has a bias of 7 and no infinity. Only a magnitude of all ones is NaN.
struct E4m3 {
  static constexpr int kFractionBits = 3;
  static constexpr int kLeastExponent = -6;

  uint8_t bits;

  /// Rounds to nearest even, and saturates.
  static E4m3 nearest(float value) {
    if (std::isnan(value)) return {0x7F};
    const float magnitude = std::min(std::fabs(value), 448.0F);
    const int exponent = std::max(std::ilogb(magnitude), kLeastExponent);
    const auto steps = std::lrint(std::ldexp(magnitude, kFractionBits - exponent));
    return {static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) +
                                 ((exponent - kLeastExponent) << kFractionBits) + steps)};
  }

  constexpr bool is_nan() const { return (bits & 0x7F) == 0x7F; }
  constexpr int field() const { return bits >> kFractionBits & 15; }

  /// The value is `significand() * 2^(exponent() - kFractionBits)`.
  constexpr int exponent() const { return std::max(field() - 7, kLeastExponent); }
  constexpr int significand() const {
    return ((field() > 0 ? 8 : 0) + (bits & 7)) * (bits < 0x80 ? 1 : -1);
  }
};

}  // namespace trunkline::cuda_model
