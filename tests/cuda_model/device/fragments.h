// How tensor core operands are spread over the lanes of a warp, and their product.
#pragma once

#include <cstring>

#include "cuda_model/formats.h"
#include "device/thread_set.h"

namespace trunkline::cuda_model {

constexpr int kWarpRows = 16;  // M of one warp
constexpr int kDepth = 16;     // K

struct Position {
  int row;
  int column;
};

/// Where a lane's element lies in its warp's 16 rows of A or D, for mma and wgmma alike.
constexpr Position in_rows(int lane, int element) {
  return {lane / 4 + element / 2 % 2 * 8, element / 4 * 8 + lane % 4 * 2 + element % 2};
}

/// Where a lane's element lies in mma's B, which is K by N.
constexpr Position in_b(int lane, int element) {
  return {element / 2 * 8 + lane % 4 * 2 + element % 2, lane / 4};
}

/// Registers hold two elements each, the first in the low half.
inline float element_of(Format format, const uint32_t* registers, int element) {
  return decode(format, static_cast<uint16_t>(registers[element / 2] >> element % 2 * 16));
}

/// One warp's D = A B, as plain matrices with room for `kMaxColumns`.
template <int kMaxColumns>
struct WarpProduct {
  float a[kWarpRows][kDepth];
  float b[kDepth][kMaxColumns];
  float d[kWarpRows][kMaxColumns];

  void take_a(int lane, Format format, const uint32_t* registers) {
    for (int element = 0; element < 8; ++element) {
      const auto [row, k] = in_rows(lane, element);
      a[row][k] = element_of(format, registers, element);
    }
  }

  /// In blocks of 8 rows by 4 columns, whose sums fit the registers of any vector unit.
  void multiply(int columns) {
    using Four [[gnu::vector_size(16)]] = float;
    for (int top = 0; top < kWarpRows; top += 8) {
      for (int left = 0; left < columns; left += 4) {
        Four sums[8] = {};
        for (int k = 0; k < kDepth; ++k) {
          Four factors;
          std::memcpy(&factors, &b[k][left], sizeof(Four));
          for (int row = 0; row < 8; ++row) sums[row] += a[top + row][k] * factors;
        }
        for (int row = 0; row < 8; ++row)
          std::memcpy(&d[top + row][left], &sums[row], sizeof(Four));
      }
    }
  }

  void add_to(int lane, float* accumulator, int columns) const {
    for (int left = 0; left < columns; left += 8, accumulator += 4) {
      for (int element = 0; element < 4; ++element) {
        const auto [row, column] = in_rows(lane, element);
        accumulator[element] += d[row][left + column];
      }
    }
  }
};

}  // namespace trunkline::cuda_model
