// A matrix of 16-bit values in shared memory, laid out as TMA writes it and wgmma reads it.
// cp.async and ldmatrix follow suit.
#pragma once

#include "cuda/ptx/thread.cuh"

namespace trunkline::cuda {

constexpr int kPanelColumns = 64;  // 128 bytes, the widest swizzle
constexpr int kPacketColumns = 8;  // 16 bytes, the unit that the swizzle moves

/// Panels of 64 columns, one after another. Within a panel, a row's eight packets are permuted by
/// XOR with the row's index, so that reading a column of packets meets no bank conflict.
template <int kRows, int kColumns>
struct alignas(1024) Tile {
  static constexpr int kPanels = kColumns / kPanelColumns;
  uint16_t panels[kPanels][kRows][kPanelColumns];

  /// The 16 bytes that hold columns 8 `packet` to 8 `packet` + 7 of `row`.
  TL_DEVICE uint16_t* packet_at(int row, int packet) {
    return &panels[packet / 8][row][((packet ^ row) & 7) * kPacketColumns];
  }

  /// A lane's place in a block of 16 columns: its row, and which of the two packets.
  TL_DEVICE static uint32_t place(uint32_t row, uint32_t half) {
    return row * kPanelColumns + ((half ^ row) & 7) * kPacketColumns;
  }

  /// That place in the block from `row`, a multiple of 8, and `column`, a multiple of 16. Spelt so
  /// that an unrolled loop needs four registers and immediate offsets, not an address per block.
  TL_DEVICE const uint16_t* in_block(uint32_t place, int row, int column) const {
    return reinterpret_cast<const uint16_t*>(panels) + (place ^ column % kPanelColumns) +
           (column / kPanelColumns * kRows + row) * kPanelColumns;
  }

  /// For wgmma: all rows by the 16 columns from `column`, which the product sums over (K-major).
  TL_DEVICE uint64_t across_columns(int column) const { return describe(0, column, 16); }

  /// For wgmma: the 16 rows from `row`, which the product sums over, by the columns from `column`,
  /// a multiple of 64 (MN-major).
  TL_DEVICE uint64_t across_rows(int row, int column) const {
    return describe(row, column, sizeof(panels[0]));
  }

 private:
  // A descriptor counts in units of 16 bytes. Its stride offset separates groups of 8 rows, and its
  // leading offset separates panels (K-major operands ignore it).
  TL_DEVICE uint64_t describe(int row, int column, uint32_t leading_bytes) const {
    constexpr uint64_t kStrideBytes = 8 * sizeof(panels[0][0]);
    constexpr uint64_t kSwizzle128 = 1;
    const uint32_t offset =
        (column / kPanelColumns * kRows + row) * kPanelColumns + column % kPanelColumns;
    // All that varies is in the low word, which keeps the arithmetic in 32 bits.
    const uint32_t low = ((ptx::shared_address(this) & 0x3FFFF) >> 4) + (leading_bytes >> 4 << 16) +
                         offset / kPacketColumns;
    return low | (kStrideBytes >> 4) << 32 | kSwizzle128 << 62;
  }
};

}  // namespace trunkline::cuda
