// Loads rows from anywhere into a tile: Q, and whatever of K and V does not come by TMA.
#pragma once

#include "core/arrays.h"
#include "cuda/elements.cuh"
#include "cuda/pipeline/tile.cuh"
#include "cuda/ptx/copy.cuh"

namespace trunkline::cuda {

inline bool has_aligned_rows(const void* data, int64_t strides_or_ed) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && strides_or_ed % kPacketColumns == 0;
}

/// Whether every row of 16-bit columns starts at a multiple of 16 bytes.
inline bool has_aligned_rows(const TokenArray& array) {
  return has_aligned_rows(array.data, array.sequence_gap | array.token_stride | array.head_stride);
}

inline bool has_aligned_rows(const PagedArray& array) {
  return has_aligned_rows(array.data, array.page_stride | array.token_stride | array.head_stride);
}

/// The rows that a warp gathers. Each lane brings one.
struct RowSource {
  const uint16_t* row;  ///< for a row of zeros, any address in the array
  uint32_t present;     ///< the lanes whose row is to be read
  int dim;              ///< columns past it become zeros
  bool aligned;
};

/// Fills `count` rows, at most kMaxCount, from `first_row`, a multiple of 8, with those of the
/// lanes from `first_lane`. The copies may still be in flight on return. FP8 goes to every other
/// panel, which leaves it room to grow.
///
/// Eight lanes take a row, so an instruction moves four whole cache lines, and one exchange of
/// addresses serves all the panels.
template <int kMaxCount, bool kIsFp8, int kRows, int kColumns>
TL_DEVICE void gather(Tile<kRows, kColumns>& tile, int first_row, int count,
                      const RowSource& source, int first_lane) {
  constexpr int kRowLanes = kPanelColumns / kPacketColumns;
  constexpr int kSpread = kIsFp8 ? 2 : 1;
  using Piece = Packet<uint16_t, kPacketColumns>;
  const int packet = lane_index() % kRowLanes;
  const int own_row = lane_index() / kRowLanes;
  const uint32_t present = source.present >> (first_lane + own_row);

  const auto step = [&](int base, auto copy) {
    const int row = base + own_row;
    const uintptr_t address =
        ptx::shuffle(reinterpret_cast<uintptr_t>(source.row), first_lane + row);
    if (row >= count) return;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): shuffles move integers
    const auto* from = reinterpret_cast<const uint16_t*>(address) + packet * kPacketColumns;
    // The swizzle repeats every 8 rows, so unrolled steps differ only in an immediate offset.
    uint16_t* to =
        tile.packet_at(base % 8 + own_row, packet) + (first_row + base / 8 * 8) * kPanelColumns;
#pragma unroll
    for (int column = 0; column * kSpread < kColumns; column += kPanelColumns) {
      const bool exists =
          (present >> base & 1) != 0 && column + packet * kPacketColumns < source.dim;
      copy(to + column * kSpread * kRows, from + column, exists);
    }
  };
  constexpr int kStepRows = kWarpSize / kRowLanes;
  if (kIsFp8 || source.aligned) {
#pragma unroll
    for (int base = 0; base < kMaxCount; base += kStepRows) {
      step(base, [](uint16_t* to, const uint16_t* from, bool exists) {
        ptx::copy_16_bytes(to, from, exists);
      });
    }
  } else {
#pragma unroll 1
    for (int base = 0; base < kMaxCount; base += kStepRows) {
      step(base, [](uint16_t* to, const uint16_t* from, bool exists) {
        *reinterpret_cast<Piece*>(to) = exists ? Piece::load(from, kPacketColumns) : Piece{};
      });
    }
  }
}

}  // namespace trunkline::cuda
