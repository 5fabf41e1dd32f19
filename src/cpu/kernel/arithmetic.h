// The ways to multiply: widen to fp32, take bf16 in pairs with one dot instruction, or stay in
// fp16.
//
// All work on 32-bit operands, held in `Floats` whatever their bits mean, so that one matrix
// product serves them. An operand holds kPack neighbours along the axis that the product sums over.
// A row of K or V is read a band at a time, and its dims land in whatever lane order is cheapest;
// q is put in the same order once, and the output back once.
#pragma once

#include "core/problem.h"
#include "cpu/kernel/convert.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kBandDims = 2 * kLanes;

/// The number of dims in a band is this type, or an int (a multiple of 8) for a row's short last.
using WholeBand = Constant<kBandDims>;

TL_INLINE int count_bands(unsigned dim) { return static_cast<int>(ceil_div(dim, kBandDims)); }

/// Calls `visit(band, dims in it)`.
template <class Visit>
TL_INLINE void for_each_band(unsigned dim, Visit visit) {
  const int64_t whole = dim / kBandDims;
  for (int64_t band = 0; band < whole; ++band) visit(band, WholeBand{});
  if constexpr (kBandDims > 8) {
    if (dim % kBandDims != 0) visit(whole, static_cast<int>(dim % kBandDims));
  }
}

/// The first `bytes`, a multiple of 16, then zeros. What follows a row may be NaN, or unmapped.
template <class Vector>
TL_INLINE Vector load_first(const void* from, int bytes) {
  if (bytes >= static_cast<int>(sizeof(Vector))) return load<Vector>(from);
  if (bytes <= 0) return Vector{};
  if constexpr (sizeof(Vector) == 16) {
    return Vector{};  // unreachable
  } else {
#if defined(__AVX2__)
    if constexpr (sizeof(Vector) == 32) {
      return as<Vector>(_mm256_zextsi128_si256(load<__m128i>(from)));
    }
#endif
#if defined(__AVX512F__)
    if constexpr (sizeof(Vector) == 64) {
      return as<Vector>(_mm512_maskz_loadu_epi32((1U << bytes / 4) - 1, from));
    }
#endif
    return load<Vector>(from);  // 8 bytes, of which any multiple of 16 is all
  }
}

/// Of bf16, even and odd dims are a shift and a mask away; their natural order would cost shuffles.
TL_INLINE void split_pairs(Words pairs, Floats* to) {
  to[0] = as<Floats>(pairs << 16);
  to[1] = as<Floats>(pairs & 0xFFFF0000);
}

/// fp32 multiply-add, for a cache of T.
template <class T>
struct Widened {
  using Element = T;
  static constexpr int kPack = 1;
  /// What q and the output make up for, so that K and V need not.
  static constexpr float kGain = std::is_same_v<T, Fp8> ? kFp8Gain : 1;

  TL_INLINE static Floats dot(Floats sum, Floats a, Floats b) {
#if defined(__AVX2__) && !defined(__AVX512F__)
    // With so few registers, the compiler would reorder a product until it spills, and copy its
    // sums around.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return sum + a * b;
#endif
  }

  TL_INLINE static void load_key(const T* from, int dims, Floats* to) {
    if constexpr (std::is_same_v<T, Bf16>) {
      split_pairs(load_first<Words>(from, 2 * dims), to);
    } else if constexpr (std::is_same_v<T, Fp8>) {
      widen_scaled_down(from, dims, to);
    } else if constexpr (std::is_same_v<T, Fp16>) {
      to[0] = widen(load_first<Halves>(from, 2 * dims), T{});
      to[1] = widen(load_first<Halves>(from + kLanes, 2 * (dims - kLanes)), T{});
    } else {
      to[0] = load_first<Floats>(from, 4 * dims);
      to[1] = load_first<Floats>(from + kLanes, 4 * (dims - kLanes));
    }
  }

  /// Lane `place` of a band's two vectors holds this dim.
  static constexpr int dim_at(int place) {
    return std::is_same_v<T, Bf16> ? place % kLanes * 2 + place / kLanes : place;
  }

  /// The band at `offset` of the kPack tokens `rows`.
  TL_INLINE static void load_values(const T* const* rows, int64_t offset, int dims, Floats* to) {
    load_key(rows[0] + offset, dims, to);
  }

  /// From the weights of kPack tokens, for the same rows.
  TL_INLINE static Floats pack(const Floats* weights) { return weights[0]; }

  /// Stores kLanes / kPack operands, from weights whose neighbouring lanes are neighbouring tokens.
  TL_INLINE static void store_neighbours(float* to, Floats weights) { store(to, weights); }
};

#ifdef __AVX512BF16__

/// vdpbf16ps: two exact products and their fp32 sum per lane. The softmax weights are rounded to
/// bf16 for it, as they are for a GPU's tensor cores.
struct PairedBf16 {
  using Element = Bf16;
  static constexpr int kPack = 2;
  static constexpr float kGain = 1;

  TL_INLINE static Floats dot(Floats sum, Floats a, Floats b) {
    return _mm512_dpbf16_ps(sum, as<__m512bh>(a), as<__m512bh>(b));
  }

  TL_INLINE static void load_key(const Bf16* from, int dims, Floats* to) {
    to[0] = load_first<Floats>(from, 2 * dims);
  }

  /// Of V. The unpack instructions work within each 128 bits.
  static constexpr int dim_at(int place) {
    return place % kLanes / 4 * 8 + place / kLanes * 4 + place % 4;
  }

  TL_INLINE static void load_values(const Bf16* const* rows, int64_t offset, int dims, Floats* to) {
    const auto first = as<__m512i>(load_first<Words>(rows[0] + offset, 2 * dims));
    const auto second = as<__m512i>(load_first<Words>(rows[1] + offset, 2 * dims));
    to[0] = as<Floats>(_mm512_unpacklo_epi16(first, second));
    to[1] = as<Floats>(_mm512_unpackhi_epi16(first, second));
  }

  TL_INLINE static Floats pack(const Floats* weights) {
    const Words lane = as<Words>(lane_numbers());
    const Words interleave = lane | (lane + kLanes) << 16;
    const auto halves = as<__m512i>(_mm512_cvtne2ps_pbh(weights[1], weights[0]));
    return as<Floats>(_mm512_permutexvar_epi16(as<__m512i>(interleave), halves));
  }

  TL_INLINE static void store_neighbours(float* to, Floats weights) {
    store(to, as<Halves>(_mm512_cvtneps_pbh(weights)));
  }
};

#endif

/// Whether the sums of an arithmetic are narrower than fp32.
template <class Math>
constexpr bool kHasShortSums = requires {
  Math::kBandsPerSum;
};

/// Moves short sums into fp32 totals before they grow too long. Lane j of total i is for sum
/// [i][j].
template <class Math, int kVectors>
class ShortSums {
 public:
  using Sums = Floats[kVectors][kLanes];

  /// Comes before each band is added.
  TL_INLINE void make_room(Sums& sums) {
    if (__builtin_expect(bands_++ < Math::kBandsPerSum, 1)) return;
    bands_ = 1;
    TL_UNROLL for (int i = 0; i < kVectors; ++i) {
      totals_[i] = total(sums, i);
      TL_UNROLL for (Floats& sum : sums[i]) sum = Floats{};
    }
  }

  TL_INLINE Floats total(const Sums& sums, int i) const {
    Floats wide[kLanes];
    TL_UNROLL for (int j = 0; j < kLanes; ++j) wide[j] = Math::widen_sum(sums[i][j]);
    return totals_[i] + sum_each(wide);
  }

 private:
  Floats totals_[kVectors] = {};
  int bands_ = 0;
};

TL_INLINE Ints is_finite(Floats x) { return x * 0 == 0; }

/// For values that are too small for their sum to overflow.
template <int kCount>
TL_INLINE bool are_finite(const Floats* vectors) {
  Floats sum = vectors[0];
  TL_UNROLL for (int i = 1; i < kCount; ++i) sum += vectors[i];
  return is_finite(sum_across<kLanes>(sum))[0] != 0;
}

#ifdef TL_FP16_SCORES

/// fp16 multiply-add on 8 lanes, for q.k alone: half the instructions, and none to convert K.
struct HalfSums {
  using Element = Fp16;
  static constexpr int kPack = 2;
  static constexpr float kGain = 1;
  /// A sum is widened after this many bands, so a lane rounds at most so often whatever the dim.
  static constexpr int kBandsPerSum = 16;

  TL_INLINE static Floats dot(Floats sum, Floats a, Floats b) {
    // Through the intrinsic and its casts, GCC 12 copies every sum twice in each pass of a loop.
    asm("fmla %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
  }

  TL_INLINE static Floats widen_sum(Floats sum) { return low(sum) + high(sum); }

  /// fp32 sums of the same operands, for a score that overflows.
  struct Fallback {
    TL_INLINE static Floats dot(Floats sum, Floats a, Floats b) {
      return sum + low(a) * low(b) + high(a) * high(b);
    }
  };

  TL_INLINE static void load_key(const Fp16* from, int /*dims*/, Floats* to) {
    to[0] = load<Floats>(from);
  }

  /// Of V.
  static constexpr int dim_at(int place) { return Widened<Fp16>::dim_at(place); }

 private:
  TL_INLINE static Floats low(Floats x) { return vcvt_f32_f16(vget_low_f16(as<float16x8_t>(x))); }
  TL_INLINE static Floats high(Floats x) { return vcvt_high_f32_f16(as<float16x8_t>(x)); }
};

#endif

/// Calls `visit` with the arithmetic for the narrow loop's q.k, where `Math` is that of the rest.
template <class Math, class Visit>
TL_INLINE void with_key_arithmetic([[maybe_unused]] DType q_dtype, Visit visit) {
#ifdef TL_FP16_SCORES
  if constexpr (std::is_same_v<typename Math::Element, Fp16>) {
    if (q_dtype == DType::float16) return visit(HalfSums{});
  }
#endif
  visit(Math{});
}

/// Calls `visit` with the fastest arithmetic that loses no bit of q or of the cache.
template <class Visit>
TL_INLINE auto with_arithmetic(DType q_dtype, DType kv_dtype, Visit visit) {
#ifdef __AVX512BF16__
  if (q_dtype == DType::bfloat16 && kv_dtype == q_dtype) return visit(PairedBf16{});
#else
  static_cast<void>(q_dtype);
#endif
  return with_any_element(kv_dtype, [&]<class T>(T) { return visit(Widened<T>{}); });
}

/// Operand vectors in a band of q or K.
template <class Math>
constexpr int kKeyVectors = 2 / Math::kPack;

/// Moves a band between its natural order and that of Math::dim_at.
template <class Math>
class LaneOrder {
 public:
  TL_INLINE static void apply(Floats* band) { reorder<dim_at<0>, dim_at<kLanes>>(band); }
  TL_INLINE static void undo(Floats* band) { reorder<place_of<0>, place_of<kLanes>>(band); }

 private:
  template <int kFirst>
  static constexpr int dim_at(int lane) {
    return Math::dim_at(kFirst + lane);
  }

  template <int kFirst>
  static constexpr int place_of(int lane) {
    int place = 0;
    while (Math::dim_at(place) != kFirst + lane) ++place;
    return place;
  }

  template <int (*kLow)(int), int (*kHigh)(int)>
  TL_INLINE static void reorder(Floats* band) {
    const Floats low = permute<kLow>(band[0], band[1]);
    band[1] = permute<kHigh>(band[0], band[1]);
    band[0] = low;
  }
};

/// A row of sums, whose bands lie `stride` vectors apart.
struct BandedRow {
  const Floats* first;
  int stride;
};

/// Writes `change` of each of a row's vectors, with the dims in their natural order.
template <class Math, class T, class Change>
TL_INLINE void write_row(BandedRow row, int dim, T* to, Change change) {
  for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
    const Floats* from = row.first + band * row.stride;
    Floats x[] = {change(from[0] * Math::kGain), change(from[1] * Math::kGain)};
    T room[kBandDims];
    constexpr bool kIsWhole = std::is_same_v<decltype(dims), WholeBand>;
    T* whole = kIsWhole ? to + band * kBandDims : room;
    if constexpr (std::is_same_v<T, Bf16>) {
      // As in `split_pairs`, even and odd dims meet without a shuffle.
      if constexpr (!std::is_same_v<Math, Widened<Bf16>>) {
        LaneOrder<Math>::undo(x);
        LaneOrder<Widened<Bf16>>::apply(x);
      }
      store(whole, bf16_on_top(x[0]) >> 16 | (bf16_on_top(x[1]) & 0xFFFF0000));
    } else {
      LaneOrder<Math>::undo(x);
      store_floats(whole, x[0]);
      store_floats(whole + kLanes, x[1]);
    }
    for (int i = 0; !kIsWhole && i < dims; i += kDimMultiple) {
      std::memcpy(to + band * kBandDims + i, room + i, kDimMultiple * sizeof(T));
    }
  });
}

/// The register-blocked product C += A B, over a multiple of kUnroll steps. `a(row, step)` is one
/// operand, `b(step, vectors)` fills one row of B, and `aside(step % kUnroll)` may prefetch.
template <class Math, int kUnroll, int kRows, int kVectors, class A, class B, class Aside>
TL_INLINE void multiply_add(Floats (&c)[kRows][kVectors], int64_t steps, A a, B b, Aside aside) {
  TL_NO_UNROLL for (int64_t first = 0; first < steps; first += kUnroll) {
    TL_UNROLL for (int phase = 0; phase < kUnroll; ++phase) {
      aside(phase);
      Floats of_b[kVectors];
      b(first + phase, of_b);
      TL_UNROLL for (int row = 0; row < kRows; ++row) {
        const Floats of_a = splat(a(row, first + phase));
        TL_UNROLL for (int i = 0; i < kVectors; ++i) c[row][i] =
            Math::dot(c[row][i], of_a, of_b[i]);
      }
    }
  }
}

/// O = O decay + P V, for kRows rows and kBands bands of O. A band's rows are adjacent, and
/// bands lie kBandStride vectors apart.
template <class Math, int kUnroll, int kRows, int kBands, int kBandStride, class Decay, class P,
          class V, class Aside>
TL_INLINE void add_values(Floats* o, int steps, Decay decay, P p, V v, Aside aside) {
  // Summing a tile on its own first keeps rounding errors from piling up over a long range.
  Floats c[kRows][2 * kBands];
  TL_UNROLL for (int row = 0; row < kRows; ++row) {
    TL_UNROLL for (int i = 0; i < 2 * kBands; ++i) c[row][i] = Floats{};
  }
  multiply_add<Math, kUnroll>(c, steps, p, v, aside);
  TL_UNROLL for (int row = 0; row < kRows; ++row) {
    const float factor = decay(row);
    TL_UNROLL for (int i = 0; i < 2 * kBands; ++i) {
      Floats& sum = o[i / 2 * kBandStride + 2 * row + i % 2];
      sum = sum * factor + c[row][i];
    }
  }
}

}  // namespace trunkline::cpu::TL_ISA
