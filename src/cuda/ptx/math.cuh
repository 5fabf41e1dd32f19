// Conversions and the exponential.
#pragma once

#include <type_traits>

#include "core/element.h"
#include "cuda/ptx/thread.cuh"

namespace trunkline::ptx {

TL_DEVICE int count_bits(uint32_t bits) { return __popc(bits); }

/// 2^x within 2 ulp; results below 2^-126 are zero.
TL_DEVICE float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// Rounds two values to nearest even; `low` lands in the low half.
template <class T>
TL_DEVICE uint32_t pack(float low, float high) {
  uint32_t pair;
  if constexpr (std::is_same_v<T, Bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

TL_DEVICE float widen(Bf16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }

TL_DEVICE float widen(Fp16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

}  // namespace trunkline::ptx
