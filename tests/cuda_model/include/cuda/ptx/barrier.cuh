// The model's twin of src/cuda/ptx/barrier.cuh.
#pragma once

#include "cuda/ptx/thread.cuh"

namespace trunkline::ptx {

struct Barrier {
  uint64_t word;
};

void init(Barrier& barrier, uint32_t arrivals);
void arrive(Barrier& barrier);
void arrive_expecting(Barrier& barrier, uint32_t bytes);
void wait(Barrier& barrier, uint32_t parity);
void fence_async_proxy();

}  // namespace trunkline::ptx
