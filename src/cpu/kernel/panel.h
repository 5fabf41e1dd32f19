// The matrix products of the wide loop and of the backward pass, and how their operands lie.
//
// Scores are transposed: a panel is a few vectors with one query row in each lane.
#pragma once

#include "cpu/kernel/arithmetic.h"

namespace trunkline::cpu::TL_ISA {

// Three quarters of the registers accumulate; the rest hold one row of B and one operand of A.
constexpr int kPanelAccumulators = kRegisters * 3 / 4;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 3;
constexpr int kPanelUnroll = 4;
constexpr int kTileTokens = 96;  // a multiple of every kDotTokens

/// The keys that meet a panel of kVectors at once. Each takes a general register.
template <int kVectors>
constexpr int kDotTokens = lesser(kPanelAccumulators / kVectors, 12);

/// A key is read where it lies if its elements are operands already.
template <class Math>
constexpr bool kKeysInPlace = sizeof(typename Math::Element) * Math::kPack == sizeof(float);

/// The operands of a key of `dim`, as `PanelDots` counts them.
template <class Math>
TL_INLINE int count_steps(int dim) {
  // Split pairs leave a short band's zeros between its dims, and not only after them.
  return (std::is_same_v<Math, Widened<Bf16>> ? round_up(dim, kBandDims) : dim) / Math::kPack;
}

template <class Math>
TL_INLINE void convert_key(const typename Math::Element* from, int dim, Floats* to) {
  for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
    Math::load_key(from + band * kBandDims, dims, to + band * kKeyVectors<Math>);
  });
}

/// Returns the key's operands, which are in `room` unless they need no converting.
template <class Math>
TL_INLINE const void* take_key(const typename Math::Element* from, int dim, Floats* room) {
  if constexpr (kKeysInPlace<Math>) return from;
  convert_key<Math>(from, dim, room);
  return room;
}

/// `PanelDots` may overrun `count` keys.
TL_INLINE void pad_keys(const void** keys, int count) {
  for (int i = count; i < lesser(round_up(count, kPanelAccumulators), kTileTokens); ++i)
    keys[i] = keys[0];
}

/// Lays `count` rows out as [band][step][2], with bands kBandStride vectors apart.
template <class Math, int kBandStride>
TL_INLINE void take_values(const typename Math::Element* const* rows, int count, int dim,
                           Floats* to) {
  for (int step = 0; step < count / Math::kPack; ++step) {
    const typename Math::Element* const from[] = {rows[step * Math::kPack],
                                                  rows[(step + 1) * Math::kPack - 1]};
    for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
      Math::load_values(from, band * kBandDims, dims, to + 2 * step + band * kBandStride);
    });
  }
}

/// Stands for a row that only pads, or that must not be read.
template <class T>
constexpr T kZeros[kMaxQkDim + kBandDims] = {};

/// Transposes kLanes `rows` into a panel, whose steps lie `stride` vectors apart.
template <class Math>
TL_INLINE void place_in_panel(const typename Math::Element* const* rows, int dim, Floats* panel,
                              int64_t stride) {
  // Pairs of bf16 are split afterwards, which halves the shuffles.
  constexpr bool kSplits = std::is_same_v<Math, Widened<Bf16>>;
  for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
    TL_UNROLL for (int i = 0; i < (kSplits ? 1 : kKeyVectors<Math>); ++i) {
      Floats block[kLanes];
      TL_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        Floats operands[2];
        Math::load_key(rows[lane] + band * kBandDims, dims, operands);
        block[lane] =
            kSplits ? load_first<Floats>(rows[lane] + band * kBandDims, 2 * dims) : operands[i];
      }
      transpose(block);
      Floats* to = panel + (band * kKeyVectors<Math> + i) * kLanes * stride;
      TL_UNROLL for (int lane = 0; lane < kLanes; ++lane, to += stride) {
        Floats operands[2] = {block[lane]};
        if constexpr (kSplits) {
          split_pairs(as<Words>(block[lane]), operands);
          to[kLanes * stride] = operands[1];
        }
        to[0] = operands[0];
      }
    }
  });
}

/// The dot products of some keys with a panel's rows.
template <class Math, int kVectors>
class PanelDots {
 public:
  static constexpr int kTokens = kDotTokens<kVectors>;

  TL_INLINE PanelDots() { TL_UNROLL for (int i = 0; i < kTokens * kVectors; ++i) at(i) = Floats{}; }

  template <class Aside>
  TL_INLINE void add(const void* const* keys, const Floats* panel, int steps, Aside aside) {
    const float* k[kTokens];
    TL_UNROLL for (int i = 0; i < kTokens; ++i) k[i] = static_cast<const float*>(keys[i]);
    multiply_add<Math, kPanelUnroll>(
        sums_, steps, [&](int row, int64_t step) TL_LAMBDA { return load<float>(k[row] + step); },
        [&](int64_t step, Floats* b) TL_LAMBDA {
          TL_UNROLL for (int i = 0; i < kVectors; ++i) b[i] = panel[step * kVectors + i];
        },
        aside);
  }

  /// As [token][kPanelVectors].
  TL_INLINE void store(Floats* to) {
    TL_UNROLL for (int i = 0; i < kTokens * kVectors; ++i) {
      to[i / kVectors * kPanelVectors + i % kVectors] = at(i);
    }
  }

 private:
  TL_INLINE Floats& at(int i) { return sums_[i / kVectors][i % kVectors]; }

  Floats sums_[kTokens][kVectors];
};

/// A matrix of operands, whose strides count them.
template <int kRowStride, int kStepStride>
struct Weights {
  const float* first;

  TL_INLINE float operator()(int row, int64_t step) const {
    return first[row * kRowStride + step * kStepStride];
  }
  TL_INLINE Weights from(int row, int step) const {
    return {first + row * kRowStride + step * kStepStride};
  }
};

/// O = O decay + A V, for `rows` rows of O, which is [band][row][2]. V is as `take_values` leaves
/// it. `steps(block)` is what to sum over for a block of rows, in multiples of
/// kPanelUnroll.
template <class Math, int kOutputStride, int kValueStride, class Steps, class Decay, class A,
          class Aside>
TL_INLINE void add_weighted_values(Floats* o, int rows, const Floats* values, int bands,
                                   Steps steps, Decay decay, A a, Aside aside) {
  constexpr int kBlockRows = 6;
  constexpr int kBlockBands = kPanelAccumulators / kBlockRows / 2;
  for_each_block<kBlockBands>(bands, [&]<int kBands>(int band, Constant<kBands>) TL_LAMBDA {
    for_each_block<kBlockRows>(rows, [&]<int kRows>(int row, Constant<kRows>) TL_LAMBDA {
      const Range summed = steps(Range{row, row + kRows});
      const Floats* v = values + band * kValueStride + 2 * summed.begin;
      add_values<Math, kPanelUnroll, kRows, kBands, kOutputStride>(
          o + band * kOutputStride + 2 * row, summed.end - summed.begin,
          [&](int i) TL_LAMBDA { return decay(row + i); }, a.from(row, summed.begin),
          [&](int64_t step, Floats* b) TL_LAMBDA {
            TL_UNROLL for (int i = 0; i < 2 * kBands; ++i) {
              b[i] = v[i / 2 * kValueStride + 2 * step + i % 2];
            }
          },
          aside);
    });
  });
}

}  // namespace trunkline::cpu::TL_ISA
