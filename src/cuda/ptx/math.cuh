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

/// 1 / x within 1 ulp. A division would call a subroutine, around which wgmma cannot run.
TL_DEVICE float reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// prmt: byte i of the result follows nibble i of `selector`. Its low three bits choose among the
/// bytes of `low` and `high`; if its top bit is set, that byte's sign fills the result's.
TL_DEVICE uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

/// Multiplies the low halves and the high halves, as T. Subnormal values count in full.
template <class T>
TL_DEVICE uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  uint32_t result;
  if constexpr (std::is_same_v<T, Bf16>) {  // Ampere has no plain multiplication for it
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(0x80008000U));
  } else {
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
  }
  return result;
}

/// From Ada on: rounds four values to the nearest FP8, saturating. `a` lands in the lowest byte.
TL_DEVICE uint32_t pack_fp8(float a, float b, float c, float d) {
  uint32_t four;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      " cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high};}"
      : "=r"(four)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return four;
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
