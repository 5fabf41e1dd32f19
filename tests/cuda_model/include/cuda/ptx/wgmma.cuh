// The model's twin of src/cuda/ptx/wgmma.cuh.
#pragma once

#include "cuda/ptx/thread.cuh"
#include "cuda_model/formats.h"

namespace trunkline::cuda_model {

enum class Major { k, mn };

/// The operands of wgmma.mma_async that all 128 threads must agree on.
struct Wgmma {
  Format format;
  int columns;
  uint64_t a;  ///< Unused if A is in registers.
  uint64_t b;
  Major b_major;
  bool accumulate;
  Major a_major = Major::k;

  bool operator==(const Wgmma&) const = default;
};

void wgmma(const Wgmma& instruction, float* d, const uint32_t* a_registers);
void wgmma_wait(int pending);

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

void wgmma_fence();
void wgmma_commit();

template <int kPending>
void wgmma_wait() {
  cuda_model::wgmma_wait(kPending);
}

template <int kCount>
void pin(float (&)[kCount]) {}

template <class T, int kN>
void wgmma_from_shared(float* d, uint64_t a, uint64_t b, bool accumulate) {
  cuda_model::wgmma({cuda_model::kFormatOf<T>, kN, a, b, cuda_model::Major::k, accumulate}, d,
                    nullptr);
}

template <class T, int kN>
void wgmma_from_registers(float* d, const uint32_t* a, uint64_t b) {
  cuda_model::wgmma({cuda_model::kFormatOf<T>, kN, 0, b, cuda_model::Major::mn, true}, d, a);
}

template <class T, int kN>
void wgmma_from_registers_by_rows(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  cuda_model::wgmma({cuda_model::kFormatOf<T>, kN, 0, b, cuda_model::Major::k, accumulate}, d, a);
}

template <class T>
void wgmma_across_rows(float* d, uint64_t a, uint64_t b, bool accumulate) {
  constexpr auto kMn = cuda_model::Major::mn;
  cuda_model::wgmma({cuda_model::kFormatOf<T>, 64, a, b, kMn, accumulate, kMn}, d, nullptr);
}

inline void wgmma_fp8(float* d, const uint32_t* a, uint64_t b, bool accumulate) {
  cuda_model::wgmma({cuda_model::Format::e4m3, 128, 0, b, cuda_model::Major::k, accumulate}, d, a);
}

}  // namespace trunkline::ptx
