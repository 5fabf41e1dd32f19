// A matrix of 16-bit values in shared memory, laid out as TMA writes it and wgmma reads it.
// cp.async and ldmatrix follow suit.
#pragma once

#include "cuda/ptx/thread.cuh"

namespace trunkline::cuda {

constexpr int kPanelColumns = 64;  // 128 bytes, the widest swizzle
constexpr int kPacketColumns = 8;  // 16 bytes, the unit that the swizzle moves

/// A lane's place in a block of 16 columns of a tile: its row, and which of the two packets.
TL_DEVICE uint32_t block_place(uint32_t row, uint32_t half) {
  return row * kPanelColumns + ((half ^ row) & 7) * kPacketColumns;
}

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

  /// A `block_place` in the block from `row`, a multiple of 8, and `column`, a multiple of 16.
  /// Spelt so that an unrolled loop needs four registers and immediate offsets, not an address per
  /// block.
  TL_DEVICE const uint16_t* in_block(uint32_t place, int row, int column) const {
    return reinterpret_cast<const uint16_t*>(panels) + (place ^ column % kPanelColumns) +
           (column / kPanelColumns * kRows + row) * kPanelColumns;
  }
};

}  // namespace trunkline::cuda
