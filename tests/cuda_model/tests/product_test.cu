// ldmatrix and mma.
#include "operands.cuh"

namespace trunkline::cuda_model {
namespace {

TL_INSTRUCTION_SUITE(Products);

template <class T, bool kDepthMajor>
__global__ void by_mma(float* out) {
  auto& operands = shared_as<Operands<T, 64, kDepthMajor>>();
  operands.fill();
  ptx::sync_block();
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

TEST_P(Products, Mma) {
  EXPECT_TRUE(multiplies(by_mma<Bf16, true>, 64));
  EXPECT_TRUE(multiplies(by_mma<Fp16, true>, 64));
}

TEST_P(Products, MmaWithTransposedLoads) { EXPECT_TRUE(multiplies(by_mma<Bf16, false>, 64)); }

}  // namespace
}  // namespace trunkline::cuda_model
