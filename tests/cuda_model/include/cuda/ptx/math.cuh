// The model's twin of src/cuda/ptx/math.cuh.
#pragma once

#include "cuda/ptx/thread.cuh"
#include "cuda_model/formats.h"

namespace trunkline::ptx {

inline int count_bits(uint32_t bits) { return std::popcount(bits); }

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class T>
uint32_t pack(float low, float high) {
  constexpr cuda_model::Format kFormat = cuda_model::kFormatOf<T>;
  return cuda_model::encode(kFormat, low) | uint32_t{cuda_model::encode(kFormat, high)} << 16;
}

inline float widen(Bf16 value) { return cuda_model::decode(cuda_model::Format::bf16, value.bits); }
inline float widen(Fp16 value) { return cuda_model::decode(cuda_model::Format::fp16, value.bits); }

}  // namespace trunkline::ptx
