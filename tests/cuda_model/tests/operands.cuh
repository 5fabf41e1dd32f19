// Whole products of small integers, which are exact.
#pragma once

#include "cuda/pipeline/tile.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "harness.h"

namespace trunkline::cuda_model {

constexpr int kRows = 64;
constexpr int kDepth = 128;

TL_INLINE float small_integer(uint32_t index) {
  return static_cast<float>(index * index * 2654435761U >> 28) - 8;
}
TL_INLINE float a_at(int row, int k) { return small_integer(row * kDepth + k); }
TL_INLINE float b_at(int k, int column) { return small_integer((kRows + column) * kDepth + k); }

/// One warpgroup's operands. Which axis of B is contiguous depends on `kDepthMajor`.
template <class T, int kColumns, bool kDepthMajor>
struct Operands {
  cuda::Tile<kRows, kDepth> a;
  cuda::Tile<kDepthMajor ? kColumns : kDepth, kDepthMajor ? kDepth : kColumns> b;

  TL_DEVICE void fill() {
    const auto bits = [](float value) { return static_cast<uint16_t>(ptx::pack<T>(value, 0)); };
    const int k = ptx::thread_index();
    for (int row = 0; row < kRows; ++row) a.packet_at(row, k / 8)[k % 8] = bits(a_at(row, k));
    for (int n = 0; n < kColumns; ++n) {
      (kDepthMajor ? b.packet_at(n, k / 8)[k % 8] : b.packet_at(k, n / 8)[n % 8]) =
          bits(b_at(k, n));
    }
  }

  TL_DEVICE void load_a(uint32_t (&fragment)[4], int k) {
    const int thread = ptx::thread_index();
    ptx::load_matrices(fragment,
                       a.packet_at(thread / 32 * 16 + thread % 16, k / 8 + thread / 16 % 2));
  }

  /// Two of mma's B fragments, for the 16 columns from `n`.
  TL_DEVICE void load_b(uint32_t (&fragments)[4], int k, int n) {
    const int lane = ptx::thread_index() % 32;
    if constexpr (kDepthMajor) {
      ptx::load_matrices(fragments,
                         b.packet_at(n + lane / 16 * 8 + lane % 8, k / 8 + lane / 8 % 2));
    } else {
      ptx::load_matrices_transposed(fragments, b.packet_at(k + lane % 16, n / 8 + lane / 16));
    }
  }
};

template <int kCount>
TL_DEVICE void store(const float (&d)[kCount], float* out) {
  const int thread = ptx::thread_index();
  float* mine = out + (thread / 32 * 16 + thread % 32 / 4) * 2 * kCount + thread % 4 * 2;
#pragma unroll
  for (int i = 0; i < kCount; ++i) mine[(i & 2) * 8 * kCount + i / 4 * 8 + (i & 1)] = d[i];
}

inline std::vector<float> exact_product(int columns) {
  std::vector<float> expected(kRows * columns);
  for (int i = 0; i < kRows * columns; ++i) {
    for (int k = 0; k < kDepth; ++k) expected[i] += a_at(i / columns, k) * b_at(k, i % columns);
  }
  return expected;
}

inline bool multiplies(void (*kernel)(float*), int columns) {
  const DeviceArray<float> out(kRows * columns);
  check(run(kernel, {128, sizeof(Operands<Bf16, 128, true>)}, out.data()));
  return out.read() == exact_product(columns);
}

}  // namespace trunkline::cuda_model
