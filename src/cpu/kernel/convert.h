// Between fp32 and the short formats. Every instruction set gives the same bits.
#pragma once

#include "core/element.h"
#include "cpu/kernel/vector.h"

namespace trunkline::cpu::TL_ISA {

TL_INLINE Floats widen(Halves halves, Bf16) {
  return as<Floats>(__builtin_convertvector(halves, Words) << 16);
}

/// The nearest bf16, in the upper half of each lane. The lower half means nothing.
TL_INLINE Words bf16_on_top(Floats x) {
  const auto bits = as<Words>(x);
  const Words nearest_even = bits + 0x7FFF + ((bits >> 16) & 1);
  // NOLINTNEXTLINE(misc-redundant-expression): a NaN must not be rounded into an infinity
  return x != x ? bits | 0x400000 : nearest_even;
}

TL_INLINE Halves round_to(Floats x, Bf16) {
  return __builtin_convertvector(bf16_on_top(x) >> 16, Halves);
}

#if defined(__AVX512F__)

// The masked forms, since GCC 12's plain ones warn of an uninitialised value of their own.
TL_INLINE Floats widen(Halves halves, Fp16) {
  return _mm512_maskz_cvtph_ps(0xFFFF, as<__m256i>(halves));
}

TL_INLINE Halves round_to(Floats x, Fp16) {
  return as<Halves>(_mm512_maskz_cvtps_ph(0xFFFF, x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__AVX2__)

TL_INLINE Floats widen(Halves halves, Fp16) { return _mm256_cvtph_ps(as<__m128i>(halves)); }

TL_INLINE Halves round_to(Floats x, Fp16) {
  return as<Halves>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

#elif defined(__aarch64__)

TL_INLINE Floats widen(Halves halves, Fp16) { return vcvt_f32_f16(as<float16x4_t>(halves)); }
TL_INLINE Halves round_to(Floats x, Fp16) { return as<Halves>(vcvt_f16_f32(x)); }

#else

constexpr uint32_t kRebias = (127 - 15) << 23;  // between the two formats' exponents

TL_INLINE Floats widen(Halves halves, Fp16) {
  const auto bits = __builtin_convertvector(halves, Words);
  const auto magnitude = as<Ints>(bits & 0x7FFF);
  const Words normal = (as<Words>(magnitude) << 13) + kRebias;
  const auto subnormal = as<Words>(__builtin_convertvector(magnitude, Floats) * 0x1p-24F);
  const Words finite = magnitude < 0x400 ? subnormal : normal;
  return as<Floats>((magnitude >= 0x7C00 ? normal + kRebias : finite) | (bits & 0x8000) << 16);
}

TL_INLINE Halves round_to(Floats x, Fp16) {
  const Words bits = as<Words>(x) & 0x7FFFFFFF;
  const auto magnitude = as<Floats>(bits);
  // Adding 0.5 leaves the value, rounded to a multiple of 2^-24, in the low bits.
  const Words subnormal = as<Words>(magnitude + 0.5F) & 0x7FF;
  const Words normal = (bits - kRebias + 0xFFF + ((bits >> 13) & 1)) >> 13;
  const Words finite = magnitude < 0x1p-14F ? subnormal : normal;
  const Words not_finite = as<Ints>(bits) > 0x7F800000 ? Words{} + 0x7E00 : Words{} + 0x7C00;
  const Words sign = (as<Words>(x) >> 16) & 0x8000;
  return __builtin_convertvector((magnitude < 65536.0F ? finite : not_finite) | sign, Halves);
}

#endif

/// FP8 bits in fp16's places are the value over this.
constexpr float kFp8Gain = 256;

/// Widens 2 kLanes FP8 values, of which there may be only `count`, to a 256th of each.
TL_INLINE void widen_scaled_down(const Fp8* from, int count, Floats* to) {
  using Bytes = signed char __attribute__((vector_size(2 * kLanes)));
  using Shorts = uint16_t __attribute__((vector_size(4 * kLanes)));
  Bytes bytes = {};
  if (count >= 2 * kLanes) {
    bytes = load<Bytes>(from);
  } else {
    std::memcpy(&bytes, from, count);
  }
#if defined(__AVX512F__)
  const Shorts moved = as<Shorts>(_mm512_cvtepi8_epi16(as<__m256i>(bytes))) << 7;
#elif defined(__AVX2__)
  const Shorts moved = as<Shorts>(_mm256_cvtepi8_epi16(as<__m128i>(bytes))) << 7;
#else
  const Shorts moved = __builtin_convertvector(bytes, Shorts) << 7;
#endif
  // The exponent's top bit is now a copy of the sign. It must be 0 but for NaN, which alone carries
  // into it.
  const Shorts bits = moved ^ ((moved + 0x80) & 0x4000);
#if defined(__AVX512F__)
  const Halves halves[] = {as<Halves>(_mm512_maskz_extracti64x4_epi64(0xF, as<__m512i>(bits), 0)),
                           as<Halves>(_mm512_maskz_extracti64x4_epi64(0xF, as<__m512i>(bits), 1))};
#elif defined(__AVX2__)
  const Halves halves[] = {as<Halves>(_mm256_castsi256_si128(as<__m256i>(bits))),
                           as<Halves>(_mm256_extracti128_si256(as<__m256i>(bits), 1))};
#else
  Halves halves[2];
  std::memcpy(halves, &bits, sizeof bits);
#endif
  to[0] = widen(halves[0], Fp16{});
  to[1] = widen(halves[1], Fp16{});
}

template <class T>
TL_INLINE Floats load_floats(const T* from) {
  if constexpr (std::is_same_v<T, float>) {
    return load<Floats>(from);
  } else if constexpr (std::is_same_v<T, Fp8>) {
    Floats both[2];
    widen_scaled_down(from, kLanes, both);
    return both[0] * kFp8Gain;
  } else {
    return widen(load<Halves>(from), T{});
  }
}

template <class T>
TL_INLINE void store_floats(T* to, Floats x) {
  if constexpr (std::is_same_v<T, float>) {
    store(to, x);
  } else if constexpr (std::is_same_v<T, Fp8>) {
    using Bytes = uint8_t __attribute__((vector_size(kLanes)));
    store(to, __builtin_convertvector(fp8_bits<Words>(x), Bytes));
  } else {
    store(to, round_to(x, T{}));
  }
}

/// to[i] = combine(from[i], to[i]) in fp32, touching exactly `count` elements of each.
template <class From, class To, class Combine>
TL_INLINE void transform(const From* from, To* to, int count, Combine combine) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) {
    store_floats(to + i, combine(load_floats(from + i), load_floats(to + i)));
  }
  if (i == count) return;
  From from_tail[kLanes] = {};
  To to_tail[kLanes] = {};
  std::memcpy(from_tail, from + i, (count - i) * sizeof(From));
  std::memcpy(to_tail, to + i, (count - i) * sizeof(To));
  store_floats(to_tail, combine(load_floats(from_tail), load_floats(to_tail)));
  std::memcpy(to + i, to_tail, (count - i) * sizeof(To));
}

TL_NOINLINE inline void to_floats(const void* from, DType dtype, float* to, int count) {
  with_any_element(dtype, [&]<class T>(T) {
    transform(static_cast<const T*>(from), to, count, [](Floats x, Floats) { return x; });
  });
}

TL_NOINLINE inline void from_floats(const float* from, void* to, DType dtype, int count) {
  with_any_element(dtype, [&]<class T>(T) {
    transform(from, static_cast<T*>(to), count, [](Floats x, Floats) { return x; });
  });
}

}  // namespace trunkline::cpu::TL_ISA
