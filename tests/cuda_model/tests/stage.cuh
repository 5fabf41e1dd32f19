// A tile that the tests of copies fill and read back.
#pragma once

#include <numeric>

#include "cuda/pipeline/tile.cuh"
#include "cuda/ptx/copy.cuh"
#include "harness.h"

namespace trunkline::cuda_model {

struct Stage {
  cuda::Tile<16, 64> tile;
  ptx::Barrier full;
};

inline std::vector<uint16_t> count_from_1(size_t size) {
  std::vector<uint16_t> values(size);
  std::iota(values.begin(), values.end(), 1);
  return values;
}

TL_DEVICE Stage& set_up(int arrivals) {
  Stage& stage = shared_as<Stage>();
  if (ptx::thread_index() == 0) ptx::init(stage.full, arrivals);
  ptx::sync_block();
  return stage;
}

// Each of 128 threads writes out a chunk, which another thread copied.
TL_DEVICE void write_out(Stage& stage, uint16_t* out) {
  const int chunk = 127 - ptx::thread_index();
  ptx::wait(stage.full, 0);
  for (int i = 0; i < 8; ++i) out[chunk * 8 + i] = stage.tile.packet_at(chunk / 8, chunk % 8)[i];
}

}  // namespace trunkline::cuda_model
