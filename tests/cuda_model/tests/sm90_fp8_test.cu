// FP8: rounding to it, and wgmma on it.
#include <cmath>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/operand.cuh"
#include "operands.cuh"

namespace trunkline::cuda_model {
namespace {

TL_HOPPER_SUITE(EightBits);

constexpr int kColumns = 128;

TL_DEVICE uint32_t pack_four(const float* x) { return ptx::pack_fp8(x[0], x[1], x[2], x[3]); }

__global__ void round_to_fp8(const float* values, uint32_t* out) {
  out[ptx::thread_index()] = pack_four(values + 4 * ptx::thread_index());
}

TEST_P(EightBits, PackRoundsToNearestEvenAndSaturates) {
  const DeviceArray<float> values({1, -2, 0, -0.0F,                          // exact
                                   1.0625F, 1.1875F, 1.9375F, 1.07F,         // ties, and past one
                                   0x1p-9F, 0x1p-10F, -0x3p-10F, 0x1.Ep-7F,  // subnormal
                                   448, 1000, -kInfinity, NAN});
  const DeviceArray<uint32_t> out(4);
  check(run(round_to_fp8, {4}, values.data(), out.data()));
  EXPECT_EQ(out.read(),
            (std::vector<uint32_t>{0x8000'C038, 0x3940'3A38, 0x0882'0001, 0x7FFE'7E7E}));
}

using PairsOfFp8 = cuda::Tile<kColumns, kDepth / 2>;

/// `a` is [row][k] and `b` is [column][k]. If `start` is 0, the first wgmma must ignore D.
__global__ void by_wgmma_fp8(const float* a, const float* b, float start, float* out) {
  auto& tile = shared_as<PairsOfFp8>();
  const int thread = ptx::thread_index();
  for (int k = 0; k < kDepth; k += 4) {
    reinterpret_cast<uint32_t*>(tile.packet_at(thread, k / 16))[k / 4 % 4] =
        pack_four(b + thread * kDepth + k);
  }
  ptx::fence_async_proxy();
  ptx::sync_block();

  uint32_t held[kDepth / 32][4];
  const float* mine = a + (thread / 32 * 16 + thread % 32 / 4) * kDepth + thread % 4 * 4;
#pragma unroll
  for (int i = 0; i < kDepth / 8; ++i) {
    held[i / 4][i % 4] = pack_four(mine + i % 2 * 8 * kDepth + i / 2 * 16);
  }
  const cuda::sm90::Operand operand(tile);
  float d[kColumns / 2];
#pragma unroll
  for (int i = 0; i < kColumns / 2; ++i) d[i] = start == 0 ? kInfinity : start;
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 32) {
    ptx::wgmma_fp8(d, held[k / 32], operand.across_columns(k / 2), k > 0 || start != 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

struct Product {
  std::vector<float> a = std::vector<float>(kRows * kDepth);
  std::vector<float> b = std::vector<float>(kColumns * kDepth);

  std::vector<float> added_to(float start) const {
    const DeviceArray<float> out(kRows * kColumns);
    check(run(by_wgmma_fp8, {128, sizeof(PairsOfFp8)}, DeviceArray<float>(a).data(),
              DeviceArray<float>(b).data(), start, out.data()));
    return out.read();
  }
};

// No sum passes 2^13, so all are exact.
TEST_P(EightBits, MultiplySmallIntegersExactly) {
  Product product;
  for (int i = 0; i < kRows * kDepth; ++i) product.a[i] = a_at(i / kDepth, i % kDepth);
  for (int i = 0; i < kColumns * kDepth; ++i) product.b[i] = b_at(i % kDepth, i / kDepth);
  EXPECT_EQ(product.added_to(0), exact_product(kColumns));
}

float sum_of(float start, std::vector<float> terms) {
  Product product;
  terms.resize(kDepth);
  std::copy(terms.begin(), terms.end(), product.a.begin());
  std::fill_n(product.b.begin(), kDepth, 1.0F);
  return product.added_to(start)[0];
}

TEST_P(EightBits, SumsKeepFourteenBitsAndTruncate) {
  const std::vector<float> ones(kDepth, 1);
  EXPECT_EQ(sum_of(8192, ones), 8192 + kDepth);
  EXPECT_EQ(sum_of(16384, ones), 16384);
  EXPECT_EQ(sum_of(-8192, {-1.875F, 1.875F, 1.875F}), -8191);
  EXPECT_EQ(sum_of(0, {256, -256, 0x1p-5F, 0x1p-6F}), 0x1p-5F);
  EXPECT_EQ(sum_of(0, {0x1p-9F, 0x3p-9F}), 0x1p-7F);
  EXPECT_EQ(sum_of(16383, {4}), 16386);
  EXPECT_EQ(sum_of(1 + 0x1p-13F + 0x1p-14F, {}), 1 + 0x1p-13F);
}

TEST_P(EightBits, NanSpreadsAlongItsRowOrColumnEvenTimesZero) {
  Product product;
  product.a[9 * kDepth + 40] = NAN;
  product.b[70 * kDepth + 3] = NAN;
  int i = 0;
  for (const float got : product.added_to(-kInfinity)) {
    ASSERT_TRUE(i / kColumns == 9 || i % kColumns == 70 ? std::isnan(got) : got == -kInfinity) << i;
    ++i;
  }
}

}  // namespace
}  // namespace trunkline::cuda_model
