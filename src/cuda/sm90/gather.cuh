// Loads rows from anywhere into a tile: Q, and whatever of K and V does not suit TMA.
#pragma once

#include "cuda/elements.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/sm90/tile.cuh"

namespace trunkline::cuda::sm90 {

/// The rows that a warp gathers. Each lane brings one.
struct RowSource {
  const uint16_t* row;  ///< null for a row of zeros
  const void* any_row;  ///< an address that cp.async may be given when it reads nothing
  int dim;              ///< columns past it become zeros
  bool aligned;
};

/// Fills `count` rows from `first_row` with those of the lanes from `first_lane`. Neighbouring
/// lanes copy neighbouring chunks. The copies may still be in flight on return.
template <int kRows, int kColumns>
TL_DEVICE void gather(Tile<kRows, kColumns>& tile, int first_row, int count,
                      const RowSource& source, int first_lane) {
  constexpr int kChunks = kColumns / kChunkColumns;
  using Chunk = Packet<uint16_t, kChunkColumns>;
#pragma unroll 2
  for (int base = 0; base < count * kChunks; base += kWarpSize) {
    const unsigned index = base + lane_index();
    const auto row = static_cast<int>(index / kChunks);
    const auto chunk = static_cast<int>(index % kChunks);
    const uintptr_t address =
        ptx::shuffle(reinterpret_cast<uintptr_t>(source.row), (first_lane + row) % kWarpSize);
    if (row >= count) continue;
    const bool exists = address != 0 && chunk * kChunkColumns < source.dim;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): shuffles move integers
    const auto* from = reinterpret_cast<const uint16_t*>(address + chunk * sizeof(Chunk));
    uint16_t* to = tile.chunk_at(first_row + row, chunk);
    if (source.aligned) {
      ptx::copy_16_bytes(to, exists ? from : source.any_row, exists);
    } else {
      *reinterpret_cast<Chunk*>(to) = exists ? Chunk::load(from, kChunkColumns) : Chunk{};
    }
  }
}

}  // namespace trunkline::cuda::sm90
