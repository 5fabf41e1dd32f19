// The floating formats in plain integer arithmetic, independent of the library's conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

#include "trunkline/view.h"

namespace trunkline::test {

constexpr DType kE4m3 = DType::float8_e4m3;

/// The LSE of a row that sees nothing.
constexpr double kEmpty = -std::numeric_limits<double>::infinity();

/// Rounds to nearest, ties to even. FP8 saturates.
inline std::uint16_t to_bits(DType dtype, float value) {
  const auto drop = [](std::uint32_t bits, int count) {
    return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
  };
  if (std::isnan(value)) return 0xFFFF;
  if (dtype == DType::bfloat16) return drop(std::bit_cast<std::uint32_t>(value), 16);

  const float size = std::abs(value);
  if (dtype == kE4m3) {
    const std::uint32_t sign = std::signbit(value) ? 0x80 : 0;
    if (size < 0x1p-6F) return sign | std::lrint(size * 0x1p9F);
    return sign | drop(std::bit_cast<std::uint32_t>(std::min(size, 448.0F) * 0x1p-120F), 20);
  }
  const std::uint32_t sign = std::signbit(value) ? 0x8000 : 0;
  if (size >= 0x1p16F) return sign | 0x7C00;
  if (size < 0x1p-14F) return sign | std::lrint(size * 0x1p24F);
  return sign | drop(std::bit_cast<std::uint32_t>(size * 0x1p-112F), 13);
}

inline float from_bits(DType dtype, std::uint32_t bits) {
  if (dtype == DType::bfloat16) return std::bit_cast<float>(bits << 16);
  if (dtype == kE4m3) {
    const std::uint32_t size = bits & 0x7F;
    if (size == 0x7F) return NAN;
    const float value = size < 8 ? size * 0x1p-9F : std::bit_cast<float>((size + (120 << 3)) << 20);
    return (bits & 0x80) != 0 ? -value : value;
  }
  const std::uint32_t widened = (bits & 0x8000) << 16 | (bits & 0x7FFF) << 13;
  if ((bits & 0x7C00) == 0x7C00) return std::bit_cast<float>(widened | 0x7F800000);
  return std::bit_cast<float>(widened) * 0x1p112F;
}

inline float round_to(DType dtype, float value) {
  return dtype == DType::float32 ? value : from_bits(dtype, to_bits(dtype, value));
}

/// fp32 sums and exponentials cost a few roundings, which vanish beside one 16-bit rounding.
constexpr double kFp32Floor = 1e-6;

/// The largest relative error of one rounding.
constexpr double unit_roundoff(DType dtype) {
  if (dtype == kE4m3) return 0x1p-4;
  if (dtype == DType::bfloat16) return 0x1p-8;
  return dtype == DType::float16 ? 0x1p-11 : 0x1p-24;
}

}  // namespace trunkline::test
