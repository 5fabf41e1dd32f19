// The short formats, as storage. Where speed matters, each back end converts them with its own
// instructions.
#pragma once

#include "core/portable.h"
#include "trunkline/view.h"

namespace trunkline {

struct Bf16 {
  uint16_t bits;
};

struct Fp16 {
  uint16_t bits;
};

struct Fp8 {
  std::uint8_t bits;
};

/// Calls `visit` with a value of the element type of `dtype`: a floating one of 16 or 32 bits.
#ifdef __CUDACC__
#pragma nv_exec_check_disable  // `visit` may be for the host alone, or for the device
#endif
template <class Visit>
TL_INLINE auto with_element(DType dtype, Visit visit) {
  if (dtype == DType::bfloat16) return visit(Bf16{});
  if (dtype == DType::float16) return visit(Fp16{});
  return visit(float{});
}

/// Likewise, for FP8 too.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Visit>
TL_INLINE auto with_any_element(DType dtype, Visit visit) {
  return dtype == DType::float8_e4m3 ? visit(Fp8{}) : with_element(dtype, visit);
}

TL_INLINE float to_float(float value) { return value; }
TL_INLINE float to_float(Bf16 value) {
  return __builtin_bit_cast(float, uint32_t{value.bits} << 16);
}

TL_INLINE float to_float(Fp16 value) {
  const uint32_t magnitude = value.bits & 0x7FFFU;
  const uint32_t rebias = magnitude >= 0x7C00 ? 255 - 31 : 127 - 15;
  const float size = magnitude < 0x400
                         ? static_cast<float>(magnitude) * 0x1p-24F
                         : __builtin_bit_cast(float, (magnitude << 13) + (rebias << 23));
  return value.bits > 0x7FFF ? -size : size;
}

/// Its bits, moved into fp16's places, are the value over 256.
TL_INLINE float to_float(Fp8 value) {
  if ((value.bits & 0x7F) == 0x7F) return kNan;
  const int bits = (value.bits & 0x80) << 8 | (value.bits & 0x7F) << 7;
  return to_float(Fp16{static_cast<uint16_t>(bits)}) * 256;
}

/// The bits of the nearest FP8 value, for a float or a vector of them. It saturates, but keeps NaN.
template <class Bits, class Real>
TL_INLINE Bits fp8_bits(Real x) {
  const Bits magnitude = __builtin_bit_cast(Bits, x) & 0x7FFFFFFF;
  const auto size = __builtin_bit_cast(Real, magnitude);
  // Adding 2^14 leaves the value, rounded to a multiple of 2^-9, in the low bits.
  const Bits subnormal = __builtin_bit_cast(Bits, size + 0x1p14F) & 0xF;
  const Bits normal = (magnitude - ((127 - 7) << 23) + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20;
  const Bits too_large = size >= 448.0F ? Bits{} + 0x7E : Bits{} + 0x7F;
  const Bits finite = size < 0x1p-6F ? subnormal : normal;
  return (size < 448.0F ? finite : too_large) | ((__builtin_bit_cast(Bits, x) >> 24) & 0x80);
}

}  // namespace trunkline
