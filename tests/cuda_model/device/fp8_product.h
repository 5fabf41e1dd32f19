// Hopper's tensor core product of FP8 values, with its short accumulator.
#pragma once

#include <cstdint>

#include "cuda_model/formats.h"

namespace trunkline::cuda_model {

/// D (16 x 128) = A (16x32) B (32 x 128) + D, for each warp that shares one B. The 32 products and
/// the accumulator are aligned to their largest exponent and cut to 14 bits, and so is their sum.
class Fp8Product {
 public:
  static constexpr int kColumns = 128;
  static constexpr int kDepth = 32;

  void set_b(int k, int column, E4m3 value);

  /// `a` and `d` point to the registers of each of a warp's lanes.
  void multiply(const uint32_t* const* a, float* const* d, bool accumulate) const;

 private:
  void add_row(const E4m3 (&a)[kDepth], float (&d)[kColumns]) const;

  float values_[kDepth][kColumns];
  int16_t exponents_[kDepth][kColumns];
};

}  // namespace trunkline::cuda_model
