// A tile in shared memory, as wgmma is told of it.
#pragma once

#include "cuda/pipeline/tile.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace trunkline::cuda::sm90 {

constexpr int kWgmmaStep = 16;  // of the axis that one instruction sums over

template <int kRows, int kColumns>
class Operand {
 public:
  /// Through a shuffle, so that the compiler works out the descriptors in uniform registers, and
  /// only when they are needed.
  TL_DEVICE explicit Operand(const Tile<kRows, kColumns>& tile)
      : start_(ptx::shuffle((ptx::shared_address(&tile) & 0x3FFFF) >> 4, 0)) {}

  /// All rows by the 16 columns from `column`, which the product sums over (K-major).
  TL_DEVICE uint64_t across_columns(int column) const { return describe(0, column, 16); }

  /// The 16 rows from `row`, which the product sums over, by the columns from `column`, a multiple
  /// of 64 (MN-major).
  TL_DEVICE uint64_t across_rows(int row, int column) const {
    return describe(row, column, kRows * kRowBytes);
  }

 private:
  static constexpr uint32_t kRowBytes = kPanelColumns * sizeof(uint16_t);

  // A descriptor counts in units of 16 bytes. Its stride offset separates groups of 8 rows, and its
  // leading offset separates panels (K-major operands ignore it).
  TL_DEVICE uint64_t describe(int row, int column, uint32_t leading_bytes) const {
    constexpr uint64_t kStrideBytes = 8 * kRowBytes;
    constexpr uint64_t kSwizzle128 = 1;
    const uint32_t offset =
        (column / kPanelColumns * kRows + row) * kPanelColumns + column % kPanelColumns;
    // All that varies is in the low word, which keeps the arithmetic in 32 bits.
    const uint32_t low = start_ + (leading_bytes >> 4 << 16) + offset / kPacketColumns;
    return low | (kStrideBytes >> 4) << 32 | kSwizzle128 << 62;
  }

  uint32_t start_;
};

/// S = Q K^T as one batch.
template <class T, int kQueryRows, int kTokens, int kDim>
TL_DEVICE void start_scores(float (&s)[kTokens / 2], const Operand<kQueryRows, kDim>& q,
                            const Operand<kTokens, kDim>& k) {
  ptx::wgmma_fence();
#pragma unroll
  for (int dim = 0; dim < kDim; dim += kWgmmaStep) {
    ptx::wgmma_from_shared<T, kTokens>(s, q.across_columns(dim), k.across_columns(dim), dim > 0);
  }
  ptx::wgmma_commit();
}

/// O += P V as one batch, for the columns of V from `first`, a multiple of 64.
template <class T, int kCount, int kRows, int kColumns>
TL_DEVICE void start_adding_values(float (&o)[kCount], const uint32_t (&p)[kRows / 4],
                                   const Operand<kRows, kColumns>& v, int first) {
  constexpr int kWhole = 2 * kCount / 128 * 128;
  ptx::pin(o);
  ptx::wgmma_fence();
#pragma unroll
  for (int token = 0; token < kRows; token += kWgmmaStep) {
#pragma unroll
    for (int column = 0; column < kWhole; column += 128) {
      ptx::wgmma_from_registers<T, 128>(o + column / 2, p + token / 4,
                                        v.across_rows(token, first + column));
    }
    if constexpr (kWhole < 2 * kCount) {
      ptx::wgmma_from_registers<T, 64>(o + kWhole / 2, p + token / 4,
                                       v.across_rows(token, first + kWhole));
    }
  }
  ptx::wgmma_commit();
}

}  // namespace trunkline::cuda::sm90
