// The model's twin of src/cuda/ptx/mma.cuh.
#pragma once

#include "cuda/ptx/thread.cuh"
#include "cuda_model/formats.h"

namespace trunkline::cuda_model {
void mma(Format format, float* d, const uint32_t* a, const uint32_t* b);
}

namespace trunkline::ptx {

void load_matrices(uint32_t (&matrices)[4], const void* row);
void load_matrices_transposed(uint32_t (&matrices)[4], const void* row);

template <class T>
void mma(float* d, const uint32_t* a, const uint32_t* b) {
  cuda_model::mma(cuda_model::kFormatOf<T>, d, a, b);
}

}  // namespace trunkline::ptx
