// ldmatrix, mma and wgmma, by whole products of small integers, which are exact.
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/math.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/tile.cuh"
#include "harness.h"

namespace trunkline::cuda_model {
namespace {

TL_INSTRUCTION_SUITE(Products);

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
  cuda::sm90::Tile<kRows, kDepth> a;
  cuda::sm90::Tile<kDepthMajor ? kColumns : kDepth, kDepthMajor ? kDepth : kColumns> b;

  TL_DEVICE void fill() {
    const auto bits = [](float value) { return static_cast<uint16_t>(ptx::pack<T>(value, 0)); };
    const int k = ptx::thread_index();
    for (int row = 0; row < kRows; ++row) a.chunk_at(row, k / 8)[k % 8] = bits(a_at(row, k));
    for (int n = 0; n < kColumns; ++n) {
      (kDepthMajor ? b.chunk_at(n, k / 8)[k % 8] : b.chunk_at(k, n / 8)[n % 8]) = bits(b_at(k, n));
    }
    ptx::fence_async_proxy();
    ptx::sync_block();
  }

  TL_DEVICE void load_a(uint32_t (&fragment)[4], int k) {
    const int thread = ptx::thread_index();
    ptx::load_matrices(fragment,
                       a.chunk_at(thread / 32 * 16 + thread % 16, k / 8 + thread / 16 % 2));
  }

  /// Two of mma's B fragments, for the 16 columns from `n`.
  TL_DEVICE void load_b(uint32_t (&fragments)[4], int k, int n) {
    const int lane = ptx::thread_index() % 32;
    if constexpr (kDepthMajor) {
      ptx::load_matrices(fragments, b.chunk_at(n + lane / 16 * 8 + lane % 8, k / 8 + lane / 8 % 2));
    } else {
      ptx::load_matrices_transposed(fragments, b.chunk_at(k + lane % 16, n / 8 + lane / 16));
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

template <class T, bool kDepthMajor>
__global__ void by_mma(float* out) {
  auto& operands = shared_as<Operands<T, 64, kDepthMajor>>();
  operands.fill();
  float d[32] = {};
  for (int k = 0; k < kDepth; k += 16) {
    uint32_t a[4];
    operands.load_a(a, k);
#pragma unroll
    for (int n = 0; n < 64; n += 16) {
      uint32_t b[4];
      operands.load_b(b, k, n);
      ptx::mma<T>(d + n / 2, a, b);
      ptx::mma<T>(d + n / 2 + 4, a, b + 2);
    }
  }
  store(d, out);
}

// Each step is a batch of its own, so that the accumulator chains across batches.
template <class T, int kColumns>
__global__ void by_wgmma_from_shared(float* out) {
  auto& operands = shared_as<Operands<T, kColumns, true>>();
  operands.fill();
  float d[kColumns / 2];
  for (float& stale : d) stale = kInfinity;
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    ptx::wgmma_from_shared<T, kColumns>(d, operands.a.across_columns(k),
                                        operands.b.across_columns(k), k > 0);
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

// 128 columns, by one instruction or by two side by side.
template <class T, int kColumns>
__global__ void by_wgmma_from_registers(float* out) {
  auto& operands = shared_as<Operands<T, 128, false>>();
  operands.fill();
  uint32_t a[kDepth / 16][4];
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) operands.load_a(a[k / 16], k);
  float d[64] = {};
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
    for (int n = 0; n < 128; n += kColumns) {
      ptx::wgmma_from_registers<T, kColumns>(d + n / 2, a[k / 16], operands.b.across_rows(k, n));
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

bool multiplies(void (*kernel)(float*), int columns) {
  std::vector<float> expected(kRows * columns);
  for (int i = 0; i < kRows * columns; ++i) {
    for (int k = 0; k < kDepth; ++k) expected[i] += a_at(i / columns, k) * b_at(k, i % columns);
  }
  const DeviceArray<float> out(expected.size());
  check(run(kernel, {128, sizeof(Operands<Bf16, 128, true>)}, out.data()));
  return out.read() == expected;
}

TEST_P(Products, Mma) {
  EXPECT_TRUE(multiplies(by_mma<Bf16, true>, 64));
  EXPECT_TRUE(multiplies(by_mma<Fp16, true>, 64));
}

TEST_P(Products, MmaWithTransposedLoads) { EXPECT_TRUE(multiplies(by_mma<Bf16, false>, 64)); }

TEST_P(Products, WgmmaFromShared) {
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Bf16, 64>, 64));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Fp16, 64>, 64));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Bf16, 128>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Fp16, 128>, 128));
}

TEST_P(Products, WgmmaFromRegisters) {
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Bf16, 64>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Fp16, 64>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Bf16, 128>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Fp16, 128>, 128));
}

}  // namespace
}  // namespace trunkline::cuda_model
