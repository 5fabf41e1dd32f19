#include "device/fp8_product.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "device/fragments.h"

namespace trunkline::cuda_model {
namespace {

constexpr int kKeptFractionBits = 13;
constexpr uint32_t kKeptBits = ~0U << (23 - kKeptFractionBits);

// Exponents by which a zero never leads a sum and a NaN always does, even when it meets a zero.
constexpr int16_t kOfZero = -1000;
constexpr int16_t kOfNan = 10000;

// Far below any product, yet its unit is still a normal float.
constexpr int kLeastLead = -100;

float power_of_two(int exponent) { return std::bit_cast<float>((exponent + 127) << 23); }

int16_t exponent_of(E4m3 x) {
  if (x.is_nan()) return kOfNan;
  return x.significand() == 0 ? kOfZero : static_cast<int16_t>(x.exponent());
}

/// Finite even for NaN, which travels in the exponent.
float value_of(E4m3 x) {
  return static_cast<float>(x.significand()) * power_of_two(x.exponent() - E4m3::kFractionBits);
}

/// Where a lane's byte lies in its warp's 16 rows of A.
constexpr Position in_a(int lane, int byte) {
  return {lane / 4 + byte / 4 % 2 * 8, byte / 8 * 16 + lane % 4 * 4 + byte % 4};
}

}  // namespace

void Fp8Product::set_b(int k, int column, E4m3 value) {
  values_[k][column] = value_of(value);
  exponents_[k][column] = exponent_of(value);
}

void Fp8Product::multiply(const uint32_t* const* a, float* const* d, bool accumulate) const {
  E4m3 factors[kWarpRows][kDepth];
  float sums[kWarpRows][kColumns];
  const auto for_each_sum = [&](auto visit) {
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      for (int element = 0; element < kColumns / 2; ++element) {
        const auto [row, column] = in_rows(lane, element);
        visit(d[lane][element], sums[row][column]);
      }
    }
  };
  for (int lane = 0; lane < kWarpThreads; ++lane) {
    for (int byte = 0; byte < 16; ++byte) {
      const auto [row, k] = in_a(lane, byte);
      factors[row][k] = {static_cast<uint8_t>(a[lane][byte / 4] >> byte % 4 * 8)};
    }
  }
  for_each_sum([=](float held, float& sum) { sum = accumulate ? held : 0; });
  for (int row = 0; row < kWarpRows; ++row) add_row(factors[row], sums[row]);
  for_each_sum([](float& held, float sum) { held = sum; });
}

// The loops run along the columns, so that they vectorize.
void Fp8Product::add_row(const E4m3 (&a)[kDepth], float (&d)[kColumns]) const {
  int16_t leads[kColumns];  // the largest exponent of each sum; products are not normalized
  for (int n = 0; n < kColumns; ++n) {
    const int exponent = static_cast<int>(std::bit_cast<uint32_t>(d[n]) >> 23 & 0xFF) - 127;
    leads[n] = static_cast<int16_t>(std::max(exponent, kLeastLead));
  }
  for (int k = 0; k < kDepth; ++k) {
    const int16_t exponent = exponent_of(a[k]);
    for (int n = 0; n < kColumns; ++n) {
      leads[n] = std::max(leads[n], static_cast<int16_t>(exponent + exponents_[k][n]));
    }
  }

  constexpr int kOfInfinity = 128;
  float per_unit[kColumns];
  int32_t units[kColumns];
  for (int n = 0; n < kColumns; ++n) {
    const bool finite = leads[n] < kOfInfinity;
    per_unit[n] = finite ? power_of_two(kKeptFractionBits - leads[n]) : 0;
    units[n] = finite ? static_cast<int32_t>(d[n] * per_unit[n]) : 0;
  }
  for (int k = 0; k < kDepth; ++k) {
    const float factor = value_of(a[k]);
    if (factor == 0) continue;
    for (int n = 0; n < kColumns; ++n) {
      units[n] += static_cast<int32_t>(factor * values_[k][n] * per_unit[n]);
    }
  }

  for (int n = 0; n < kColumns; ++n) {
    if (leads[n] < kOfInfinity) {
      const float sum = static_cast<float>(units[n]) / per_unit[n];
      d[n] = std::bit_cast<float>(std::bit_cast<uint32_t>(sum) & kKeptBits);
    } else if (leads[n] > kOfInfinity) {
      d[n] = std::numeric_limits<float>::quiet_NaN();
    }
  }
}

}  // namespace trunkline::cuda_model
