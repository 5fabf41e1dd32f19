// wgmma, and the trading of registers that makes room for its accumulators.
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/operand.cuh"
#include "operands.cuh"

namespace trunkline::cuda_model {
namespace {

TL_HOPPER_SUITE(Warpgroups);

// Each step is a batch of its own, so that the accumulator chains across batches.
template <class T, int kColumns>
__global__ void by_wgmma_from_shared(float* out) {
  auto& operands = shared_as<Operands<T, kColumns, true>>();
  operands.fill();
  ptx::fence_async_proxy();
  ptx::sync_block();
  const cuda::sm90::Operand a(operands.a);
  const cuda::sm90::Operand b(operands.b);
  float d[kColumns / 2];
  for (float& stale : d) stale = kInfinity;
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    ptx::wgmma_from_shared<T, kColumns>(d, a.across_columns(k), b.across_columns(k), k > 0);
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
  ptx::fence_async_proxy();
  ptx::sync_block();
  uint32_t a[kDepth / 16][4];
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) operands.load_a(a[k / 16], k);
  const cuda::sm90::Operand b(operands.b);
  float d[64] = {};
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
#pragma unroll
    for (int n = 0; n < 128; n += kColumns) {
      ptx::wgmma_from_registers<T, kColumns>(d + n / 2, a[k / 16], b.across_rows(k, n));
    }
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

// The first steps take A from registers, and the rest from shared memory, on one accumulator.
template <class T, int kHeld>
__global__ void by_wgmma_from_registers_by_rows(float* out) {
  auto& operands = shared_as<Operands<T, 32, true>>();
  operands.fill();
  ptx::fence_async_proxy();
  ptx::sync_block();
  uint32_t held[kHeld / 16][4];
#pragma unroll
  for (int k = 0; k < kHeld; k += 16) operands.load_a(held[k / 16], k);
  const cuda::sm90::Operand a(operands.a);
  const cuda::sm90::Operand b(operands.b);
  float d[16];
  for (float& stale : d) stale = kInfinity;
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kHeld; k += 16) {
    ptx::wgmma_from_registers_by_rows<T, 32>(d, held[k / 16], b.across_columns(k), k > 0);
  }
#pragma unroll
  for (int k = kHeld; k < kDepth; k += 16) {
    ptx::wgmma_from_shared<T, 32>(d, a.across_columns(k), b.across_columns(k), true);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

// Both operands lie with the summed axis across their rows, as dS^T and K do for dQ.
template <class T>
__global__ void by_wgmma_across_rows(float* out) {
  struct Transposed {
    cuda::Tile<kDepth, kRows> a;
    cuda::Tile<kDepth, 64> b;
  };
  auto& operands = shared_as<Transposed>();
  const int own = ptx::thread_index();
  for (int i = 0; i < 64; ++i) {
    operands.a.packet_at(own, i / 8)[i % 8] = static_cast<uint16_t>(ptx::pack<T>(a_at(i, own), 0));
    operands.b.packet_at(own, i / 8)[i % 8] = static_cast<uint16_t>(ptx::pack<T>(b_at(own, i), 0));
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
  const cuda::sm90::Operand a(operands.a);
  const cuda::sm90::Operand b(operands.b);
  float d[32];
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    ptx::wgmma_across_rows<T>(d, a.across_rows(k, 0), b.across_rows(k, 0), k > 0);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

__global__ void add_from_odd_threads(float* totals) {
  const auto own = static_cast<float>(ptx::thread_index());
  ptx::add_to_global(totals, {1, own, -own, 0.5F}, ptx::thread_index() % 2 == 1);
}

TEST_P(Warpgroups, MultiplyAcrossRows) {
  EXPECT_TRUE(multiplies(by_wgmma_across_rows<Bf16>, 64));
  EXPECT_TRUE(multiplies(by_wgmma_across_rows<Fp16>, 64));
}

TEST_P(Warpgroups, AddVectorsToGlobalMemory) {
  const DeviceArray<float> totals(std::vector<float>{1, 2, 3, 4});
  check(run(add_from_odd_threads, {128}, totals.data()));
  EXPECT_EQ(totals.read(), (std::vector<float>{65, 4098, -4093, 36}));
}

TEST_P(Warpgroups, MultiplyFromShared) {
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Bf16, 32>, 32));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Fp16, 32>, 32));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Bf16, 64>, 64));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Fp16, 64>, 64));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Bf16, 128>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_shared<Fp16, 128>, 128));
}

TEST_P(Warpgroups, MultiplyFromRegisters) {
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Bf16, 64>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Fp16, 64>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Bf16, 128>, 128));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers<Fp16, 128>, 128));
}

TEST_P(Warpgroups, MultiplyFromRegistersByRows) {
  EXPECT_TRUE(multiplies(by_wgmma_from_registers_by_rows<Bf16, kDepth>, 32));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers_by_rows<Fp16, kDepth>, 32));
  EXPECT_TRUE(multiplies(by_wgmma_from_registers_by_rows<Bf16, 80>, 32));
}

struct Rewritten {
  Operands<Bf16, 32, true> operands;
  ptx::Barrier landed;
  ptx::Barrier full;
};

// Loaders copy -B in, negate the packets that others copied, and fence. The math warps never fence.
__global__ void by_wgmma_after_a_rewrite(const uint16_t* negated_b, float* out) {
  auto& [operands, landed, full] = shared_as<Rewritten>();
  const int thread = ptx::thread_index();
  if (thread == 0) {
    ptx::init(landed, 128);
    ptx::init(full, 128);
  }
  if (thread < 128) operands.fill();
  ptx::fence_async_proxy();
  ptx::sync_block();
  if (thread >= 128) {
    for (int i = thread - 128; i < 32 * 16; i += 128) {
      ptx::copy_16_bytes(operands.b.packet_at(i / 16, i % 16), negated_b + 8 * i, true);
    }
    ptx::hold_for_copies(landed);
    ptx::arrive(landed);
    ptx::wait(landed, 0);
    for (int i = 255 - thread; i < 32 * 16; i += 128) {
      for (int j = 0; j < 8; ++j) operands.b.packet_at(i / 16, i % 16)[j] ^= 0x8000;
    }
    ptx::fence_async_proxy();
    ptx::arrive(full);
    return;
  }
  ptx::wait(full, 0);
  const cuda::sm90::Operand a(operands.a);
  const cuda::sm90::Operand b(operands.b);
  float d[16] = {};
  ptx::pin(d);
  ptx::wgmma_fence();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    ptx::wgmma_from_shared<Bf16, 32>(d, a.across_columns(k), b.across_columns(k), true);
  }
  ptx::wgmma_commit();
  ptx::wgmma_wait<0>();
  ptx::pin(d);
  store(d, out);
}

TEST_P(Warpgroups, MultiplyWhatLoadersRewroteAndFenced) {
  std::vector<uint16_t> negated_b(32 * kDepth);
  for (int i = 0; i < 32 * kDepth; ++i) {
    const float value = -b_at(i % kDepth, i / kDepth);
    uint32_t bits = 0;
    std::memcpy(&bits, &value, sizeof(bits));
    negated_b[i] = static_cast<uint16_t>(bits >> 16);
  }
  const DeviceArray<float> out(kRows * 32);
  check(run(by_wgmma_after_a_rewrite, {256, sizeof(Rewritten)},
            DeviceArray<uint16_t>(negated_b).data(), out.data()));
  EXPECT_EQ(out.read(), exact_product(32));
}

__global__ __launch_bounds__(384, 1) void trade_registers(int* out) {
  const int thread = ptx::thread_index();
  if (thread < 128) {
    ptx::shrink_registers<24>();
  } else {
    ptx::grow_registers<240>();
    out[thread - 128] = 1;
  }
}

TEST_P(Warpgroups, GrowByTheRegistersThatAnotherGivesUp) {
  const DeviceArray<int> out(256);
  check(run(trade_registers, {384}, out.data()));
  EXPECT_EQ(out.read(), std::vector<int>(256, 1));
}

}  // namespace
}  // namespace trunkline::cuda_model
