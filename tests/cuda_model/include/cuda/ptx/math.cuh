// The model's twin of src/cuda/ptx/math.cuh.
#pragma once

#include "cuda/ptx/thread.cuh"
#include "cuda_model/formats.h"

namespace trunkline::cuda_model {
void require_ada_or_later(const char* instruction);
}

namespace trunkline::ptx {

inline int count_bits(uint32_t bits) { return std::popcount(bits); }

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

inline float reciprocal(float x) {
  const auto flushed = [](float y) {
    return std::fabs(y) < 0x1p-126F ? std::copysign(0.0F, y) : y;
  };
  return flushed(1 / flushed(x));
}

inline uint32_t permute_bytes(uint32_t low, uint32_t high, uint32_t selector) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const uint32_t byte = bytes >> (selector & 7) * 8 & 0xFF;
    result |= ((selector & 8) == 0 ? byte : (byte >> 7) * 0xFF) << i * 8;
  }
  return result;
}

inline uint32_t pack_fp8(float a, float b, float c, float d) {
  cuda_model::require_ada_or_later("cvt to FP8");
  const auto byte = [](float value) -> uint32_t { return cuda_model::E4m3::nearest(value).bits; };
  return byte(a) | byte(b) << 8 | byte(c) << 16 | byte(d) << 24;
}

template <class T>
uint32_t pack(float low, float high) {
  constexpr cuda_model::Format kFormat = cuda_model::kFormatOf<T>;
  return cuda_model::encode(kFormat, low) | uint32_t{cuda_model::encode(kFormat, high)} << 16;
}

inline float widen(Bf16 value) { return cuda_model::decode(cuda_model::Format::bf16, value.bits); }
inline float widen(Fp16 value) { return cuda_model::decode(cuda_model::Format::fp16, value.bits); }

// A float holds the product of two 16-bit values exactly, so this rounds once.
template <class T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  const auto product = [=](int shift) {
    return widen(T{static_cast<uint16_t>(a >> shift)}) *
           widen(T{static_cast<uint16_t>(b >> shift)});
  };
  return pack<T>(product(0), product(16));
}

}  // namespace trunkline::ptx
