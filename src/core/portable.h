// What code needs to compile for both the host and the device.
#pragma once

#include <cstdint>

// Forced inlining also keeps a copy compiled for AVX-512 from being linked into baseline code.
#ifdef __CUDACC__
#define TL_INLINE __host__ __device__ __forceinline__
#define TL_PORTABLE __host__ __device__
#else
#define TL_INLINE inline __attribute__((always_inline))
#define TL_PORTABLE
#endif

// For lambdas around or in inner loops, whose accumulators stay in registers only if all is
// inlined.
#define TL_LAMBDA __attribute__((always_inline))

// For a short loop, which nvcc would unroll at a cost in registers and code.
#ifdef __CUDA_ARCH__
#define TL_ROLLED _Pragma("unroll 1")
#else
#define TL_ROLLED
#endif

// Keeps a branch's code out of the way of the loop around it.
#define TL_SELDOM(condition) __builtin_expect(static_cast<bool>(condition), 0)

namespace trunkline {

using std::int32_t;
using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;

constexpr float kInfinity = __builtin_huge_valf();
constexpr float kNan = __builtin_nanf("");

template <class T>
TL_INLINE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
TL_INLINE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

template <class T>
TL_INLINE constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}

template <class T, class U>
TL_INLINE constexpr T ceil_div(T value, U divisor) {
  return static_cast<T>((value + divisor - 1) / divisor);
}

template <class T, class U>
TL_INLINE constexpr T round_up(T value, U multiple) {
  return static_cast<T>(ceil_div(value, multiple) * multiple);
}

/// For a buffer that is reused from step to step, while the sequences get longer.
TL_INLINE constexpr uint64_t with_room_to_grow(uint64_t bytes) { return bytes + bytes / 8; }

/// The integers from `begin` up to, not including, `end`.
struct Range {
  int32_t begin = 0;
  int32_t end = 0;

  TL_INLINE constexpr bool empty() const { return end <= begin; }
  TL_INLINE constexpr int32_t size() const { return empty() ? 0 : end - begin; }
  TL_INLINE constexpr bool contains(int32_t i) const { return begin <= i && i < end; }
  TL_INLINE constexpr bool covers(Range other) const {
    return begin <= other.begin && other.end <= end;
  }
  TL_INLINE constexpr Range intersect(Range other) const {
    return {greater(begin, other.begin), lesser(end, other.end)};
  }

  TL_INLINE friend constexpr bool operator==(Range a, Range b) {
    return a.begin == b.begin && a.end == b.end;
  }
};

/// By bisection: the first index that passes a test which all later ones pass too, or the end.
template <class Test>
TL_INLINE int32_t first_where(Range range, Test test) {
  while (!range.empty()) {
    const int32_t middle = range.begin + range.size() / 2;
    range = test(middle) ? Range{range.begin, middle} : Range{middle + 1, range.end};
  }
  return range.begin;
}

}  // namespace trunkline
