// The vector type, over the compiler's vector extensions.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "core/portable.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define TL_NOINLINE __attribute__((noinline))
#define TL_NO_UNROLL _Pragma("GCC unroll 1")
#define TL_UNROLL _Pragma("GCC unroll 32")

namespace trunkline::cpu::TL_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
constexpr int kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
constexpr int kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kLanes = 4;
constexpr int kRegisters = 32;
#else
constexpr int kLanes = 4;
constexpr int kRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

template <class To, class From>
TL_INLINE To as(From from) {
  return __builtin_bit_cast(To, from);
}

template <class Vector>
TL_INLINE Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

template <class Vector>
TL_INLINE void store(void* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

namespace detail {

template <class Vector, class Scalar, int... kLane>
TL_INLINE Vector splat(Scalar value, std::integer_sequence<int, kLane...>) {
  return Vector{(static_cast<void>(kLane), value)...};
}

template <int (*kSource)(int), int... kLane>
TL_INLINE Floats permute(Floats a, Floats b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints{Constant<kSource(kLane)>::value...});
#endif
}

template <int... kLane>
TL_INLINE Ints lane_numbers(std::integer_sequence<int, kLane...>) {
  return Ints{kLane...};
}

using EachLane = std::make_integer_sequence<int, kLanes>;

}  // namespace detail

TL_INLINE Floats splat(float value) { return detail::splat<Floats>(value, detail::EachLane{}); }
TL_INLINE Ints lane_numbers() { return detail::lane_numbers(detail::EachLane{}); }

/// Lane i of the result is lane kSource(i) of a followed by b.
template <int (*kSource)(int)>
TL_INLINE Floats permute(Floats a, Floats b) {
  return detail::permute<kSource>(a, b, detail::EachLane{});
}

/// With AVX2's few registers, keeps the compiler from moving the making of a value, or from loading
/// it again for each use.
TL_INLINE Floats in_register(Floats x) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  asm volatile("" : "+v"(x));
#endif
  return x;
}

/// For a few vectors. The compiler would make a string instruction of it, which is slow to start.
TL_INLINE void zero(Floats* to, int count) {
  const Floats zeros = in_register(Floats{});
  for (int i = 0; i < count; ++i) to[i] = zeros;
}

/// Zero in the lanes whose `mask` is, even if x is NaN there.
TL_INLINE Floats where(Ints mask, Floats x) { return as<Floats>(mask & as<Ints>(x)); }

/// Each lane's 64-bit product, in halves.
struct MultiplyLanes {
  TL_INLINE void operator()(Words a, uint32_t b, Words& high, Words& low) const {
    low = a * b;
    // The compiler finds the widening multiplication in this loop, but not in vectors of 64 bits.
    uint32_t lanes[kLanes];
    store(lanes, a);
    TL_NO_UNROLL for (uint32_t& lane : lanes) lane =
        static_cast<uint32_t>(uint64_t{lane} * b >> 32);
    high = load<Words>(lanes);
  }
};

/// Where either is NaN, `a`.
TL_INLINE Floats max(Floats a, Floats b) { return b > a ? b : a; }

/// The lane orders of a butterfly step between lanes that are kDistance apart.
template <int kDistance>
struct Butterfly {
  static constexpr int vector_of(int lane) { return (lane & kDistance) != 0 ? kLanes : 0; }
  static constexpr int straight(int lane) { return vector_of(lane) + lane; }
  static constexpr int crossed(int lane) { return vector_of(lane) + (lane ^ kDistance); }
  static constexpr int lower(int lane) { return vector_of(lane) + (lane & ~kDistance); }
  static constexpr int upper(int lane) { return vector_of(lane) + (lane | kDistance); }
};

/// Within each 128 bits, every other lane of a and then of b: one cheap shuffle on any CPU.
template <int kFirst>
constexpr int every_other(int lane) {
  return (lane & 2) / 2 * kLanes + (lane & ~3) + (lane & 1) * 2 + kFirst;
}

/// Lane i of the result is the sum of the lanes of vector i: one add per vector, not log(kLanes).
template <int kDistance = 1>
TL_INLINE Floats sum_each(Floats* vectors) {
  using Order = Butterfly<kDistance>;
  TL_UNROLL for (int i = 0; i < kLanes / kDistance / 2; ++i) {
    const Floats a = vectors[2 * i];
    const Floats b = vectors[2 * i + 1];
    vectors[i] = kDistance < 4 ? permute<every_other<0>>(a, b) + permute<every_other<1>>(a, b)
                               : permute<Order::straight>(a, b) + permute<Order::crossed>(a, b);
  }
  if constexpr (2 * kDistance == kLanes) {
    return vectors[0];
  } else {
    return sum_each<2 * kDistance>(vectors);
  }
}

/// Within each 128 bits, half of a's lanes and the same of b's, by turns.
template <int kFirst>
constexpr int interleaved(int lane) {
  return (lane & 1) * kLanes + (lane & ~3) + (lane & 2) / 2 + kFirst;
}

/// Interleaving twice transposes each 4 by 4 block, and butterflies then move whole blocks.
template <int kDistance = 1>
TL_INLINE void transpose(Floats (&vectors)[kLanes]) {
  Floats before[kLanes];
  TL_UNROLL for (int i = 0; i < kLanes; ++i) before[i] = vectors[i];
  TL_UNROLL for (int i = 0; i < kLanes; ++i) {
    if constexpr (kDistance < 4) {
      const Floats* pair = before + (i & ~3) + (i & 2) / 2;
      vectors[i] = (i & 1) == 0 ? permute<interleaved<0>>(pair[0], pair[2])
                                : permute<interleaved<2>>(pair[0], pair[2]);
    } else {
      const Floats* pair = before + (i & ~kDistance);
      vectors[i] = (i & kDistance) == 0
                       ? permute<Butterfly<kDistance>::lower>(pair[0], pair[kDistance])
                       : permute<Butterfly<kDistance>::upper>(pair[0], pair[kDistance]);
    }
  }
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(vectors);
}

/// Gives each lane the `combine` of its aligned group of kGroup lanes.
template <int kGroup, class Combine>
TL_INLINE Floats across(Floats x, Combine combine) {
  if constexpr (kGroup == 1) {
    return x;
  } else {
    return across<kGroup / 2>(combine(x, permute<Butterfly<kGroup / 2>::crossed>(x, x)), combine);
  }
}

template <int kGroup>
TL_INLINE Floats max_across(Floats x) {
  return across<kGroup>(x, [](Floats a, Floats b) { return max(a, b); });
}

template <int kGroup>
TL_INLINE Floats sum_across(Floats x) {
  return across<kGroup>(x, [](Floats a, Floats b) { return a + b; });
}

/// 2^(x unit) for x <= 0, within 2e-7 and exact at 0. NaN stays NaN. Below 2^-100 the result is
/// zero, which keeps denormals, and their slow arithmetic, out of the products that follow.
TL_INLINE Floats exp2(Floats x, float unit) {
  // Adding 1.5 x 2^23 rounds to an integer and leaves it, with the exponent's bias, in the low
  // bits.
  constexpr float kRound = 12582912.0F + 127.0F;
  const Floats shifted = x * unit + kRound;
  const Floats f = x * unit - (shifted - kRound);
  Floats power = splat(1.3264727e-3F);
  for (const float coefficient : {9.6715127e-3F, 5.5507337e-2F, 0.24022242F, 0.69314698F, 1.0F}) {
    power = power * f + coefficient;
  }
  return shifted < kRound - 100 ? Floats{} : power * as<Floats>(as<Words>(shifted) << 23);
}

template <int kMax, class Visit>
TL_INLINE void with_constant(int value, Visit visit) {
  if (kMax == 1 || value == kMax) return visit(Constant<kMax>{});
  if constexpr (kMax > 1) with_constant<kMax - 1>(value, visit);
}

/// Calls `visit(first, Constant<size>)` on blocks of up to kSize that cover [0, count). The last
/// two are made even, since a small block has too few sums in flight to keep the multipliers busy.
template <int kSize, class Visit>
TL_INLINE void for_each_block(int count, Visit visit) {
  for (int first = 0, size = 0; first < count; first += size) {
    const int left = count - first;
    size = ceil_div(left, kSize) == 2 ? ceil_div(left, 2) : lesser(left, kSize);
    with_constant<kSize>(size, [&](auto constant) TL_LAMBDA { visit(first, constant); });
  }
}

}  // namespace trunkline::cpu::TL_ISA
