// Widens FP8 rows to 16 bits, in place in a tile. The loops then never know that it was FP8.
//
// A row's bytes land in the even panels, 128 values in each, and spread from there over that panel
// and the next.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/pipeline/tile.cuh"

namespace trunkline::cuda {

/// Exact, since each value fits. NaN comes out as 480, which nothing else does.
template <class T>
struct Fp8As {
  static constexpr bool kIsBf16 = std::is_same_v<T, Bf16>;
  static constexpr uint32_t kNanBits = kIsBf16 ? 0x43F0 : 0x5F80;

  /// Moves each value's bits to the foot of T's exponent, and multiplies by the biases' ratio.
  /// `selector` spreads two bytes over 16 bits each, with their signs.
  TL_DEVICE static uint32_t pair(uint32_t four, uint32_t selector) {
    const uint32_t spread = ptx::permute_bytes(four, 0, selector);
    return kIsBf16 ? ptx::multiply_pairs<T>(spread << 4 & 0x87F087F0, 0x7B807B80)
                   : ptx::multiply_pairs<T>(spread << 7 & 0xBF80BF80, 0x5C005C00);
  }

  TL_DEVICE static Packet<uint32_t, 4> eight(Packet<uint32_t, 2> bytes) {
    const auto [low, high] = bytes.elements;
    return {pair(low, 0x9180), pair(low, 0xB3A2), pair(high, 0x9180), pair(high, 0xB3A2)};
  }
};

/// The warp widens the 16 rows from `first_row`, a multiple of 8.
template <class T, int kRows, int kColumns>
TL_DEVICE void widen_strip(Tile<kRows, kColumns>& tile, int first_row) {
  constexpr int kPanels = Tile<kRows, kColumns>::kPanels;
  constexpr int kSteps = 4;
  const int packet = lane_index() % 8;
  // Rows four apart lie in opposite halves of the banks, so half a warp reads without conflict.
  const int own_row = lane_index() / 8 % 2 * 4 + lane_index() / 16;
  const auto place = [&](int step, int in_row) {
    return tile.packet_at(own_row + step % 2 * 2, in_row) +
           (first_row + step / 2 * 8) * kPanelColumns;
  };

  [[maybe_unused]] constexpr int kUnroll = kPanels % 2 == 0 ? 1 : kPanels;
  uint32_t nans = 0;
#pragma unroll kUnroll
  for (int panel = 0; panel < kPanels; panel += 2) {
    const int count = kPanels % 2 == 0 || panel + 1 < kPanels ? 2 * kSteps : kSteps;
    Packet<uint32_t, 2> bytes[2 * kSteps];
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const void* from =
          place(i % kSteps, panel * 8 + i / kSteps * 4 + packet / 2) + packet % 2 * 4;
      memcpy(&bytes[i], __builtin_assume_aligned(from, 8), sizeof bytes[i]);
    }
    ptx::sync_warp();
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const Packet<uint32_t, 4> widened = Fp8As<T>::eight(bytes[i]);
      void* to = place(i % kSteps, (panel + i / kSteps) * 8 + packet);
      memcpy(__builtin_assume_aligned(to, 16), &widened, sizeof widened);
      // Only NaN's seven bits carry into the eighth.
      nans |= ((bytes[i].elements[0] & 0x7F7F7F7F) + 0x01010101) |
              ((bytes[i].elements[1] & 0x7F7F7F7F) + 0x01010101);
    }
  }
  if ((nans & 0x80808080) == 0) return;
#pragma unroll 1
  for (int i = 0; i < kPanels * kSteps * kPacketColumns; ++i) {
    const int piece = i / kPacketColumns;
    uint16_t& value = place(piece % kSteps, piece / kSteps * 8 + packet)[i % kPacketColumns];
    if ((value & 0x7FFF) == Fp8As<T>::kNanBits) value = 0x7FFF;
  }
}

}  // namespace trunkline::cuda
