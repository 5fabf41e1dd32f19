// The fp32 sums of the backward pass, and the products that add to them.
#pragma once

#include "cpu/backward_kernels.h"
#include "cpu/kernel/panel.h"

namespace trunkline::cpu::TL_ISA {

/// A sequence's fp32 dK and dV under one head, as [tile][band of K, then of V][token][2].
class KeySums {
 public:
  static constexpr int kBandStride = 2 * kTileTokens;

  KeySums(const Shape& shape, void* memory)
      : first_(static_cast<Floats*>(memory)),
        k_bands_(count_bands(shape.qk_dim)),
        bands_(k_bands_ + count_bands(shape.v_dim)) {}

  size_t bytes(int32_t keys) const {
    return sizeof(Floats) * ceil_div(keys, kTileTokens) * bands_ * kBandStride;
  }

  /// Of the last tile only what a loop adds to, since a short sequence fills little of it.
  void clear(int32_t keys) const {
    const int32_t whole = keys / kTileTokens;
    const int rest = round_up(keys % kTileTokens, 2 * kPanelUnroll);
    std::memset(first_, 0, bytes(whole * kTileTokens));
    for (int band = 0; band < bands_ && rest > 0; ++band) {
      zero(d_k(whole) + band * kBandStride, 2 * rest);
    }
  }

  Floats* d_k(int64_t tile) const { return first_ + tile * bands_ * kBandStride; }
  Floats* d_v(int64_t tile) const { return d_k(tile) + k_bands_ * kBandStride; }

 private:
  Floats* first_;
  int k_bands_;
  int bands_;
};

template <class Math>
TL_INLINE void write_gradient(const Floats* sums, int stride, float factor, int dim,
                              typename Math::Element* to) {
  write_row<Math>({sums, stride}, dim, to, [=](Floats x) TL_LAMBDA { return x * factor; });
}

/// The products. `Dots` says only how operands multiply, so one copy serves several dtypes.
template <class Dots>
struct GradientProducts {
  static constexpr int kPack = Dots::kPack;
  // In vectors, but the last. The padding keeps them off multiples of 4 kB, as in the wide loop.
  static constexpr int kKeyStride = 2 * kTileTokens / kPack + 4;
  static constexpr int kRowStride = 2 * kBackwardRows / kPack + 4;
  static constexpr int kSumStride = 2 * kBackwardRows + 4;
  static constexpr int kOperandsOfToken = kBackwardRows / kPack + 16;

  /// S^T = K Q^T, or dP^T = V dO^T
  template <int kVectors>
  TL_NOINLINE static void dots(const void* const* keys, int tokens, const Floats* panel, int steps,
                               Floats* to) {
    for (int token = 0; token < tokens; token += kDotTokens<kVectors>) {
      PanelDots<Dots, kVectors> sums;
      sums.add(keys + token, panel, steps, [](int) {});
      sums.store(to + token * kPanelVectors);
    }
  }

  /// dQ += dS K, for a panel's rows
  TL_NOINLINE static void add_to_rows(Floats* d_q, int rows, const Floats* d_s, int tokens,
                                      const Floats* k, int bands) {
    add_weighted_values<Dots, kSumStride, kKeyStride>(
        d_q, rows, k, bands,
        [=](Range) {
          return Range{0, tokens / kPack};
        },
        [](int) { return 1.0F; },
        Weights<1, kPanelVectors * kLanes>{reinterpret_cast<const float*>(d_s)}, [](int) {});
  }

  /// dV += P^T dO, or dK += dS^T Q. No row before `first_rows[token]` sees a token or a later one.
  TL_NOINLINE static void add_to_keys(Floats* sums, int tokens, const float* weights,
                                      const int* first_rows, int end_row, const Floats* rows,
                                      int bands) {
    add_weighted_values<Dots, KeySums::kBandStride, kRowStride>(
        sums, tokens, rows, bands,
        [=](Range block) {
          return Range{first_rows[block.begin] / kPack, end_row / kPack};
        },
        [](int) { return 1.0F; }, Weights<kOperandsOfToken, 1>{weights}, [](int) {});
  }
};

}  // namespace trunkline::cpu::TL_ISA
