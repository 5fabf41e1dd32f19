// The model's twin of src/cuda/ptx/copy.cuh.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace trunkline::ptx {

enum class Reuse : std::uint8_t { likely, none };

void copy_16_bytes(void* shared, const void* global, bool read);
void copy_4_bytes(void* shared, const void* global, bool read);
void hold_for_copies(Barrier& barrier);
void wait_for_copies();
void copy_box(void* shared, const CUtensorMap& map, const int32_t (&corner)[4], Barrier& barrier,
              Reuse reuse = Reuse::likely);
void prefetch(const CUtensorMap& map);

}  // namespace trunkline::ptx
