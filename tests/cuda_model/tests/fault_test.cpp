// The model must catch mistakes, so these kernels make them.
#include <algorithm>
#include <string>

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/sm90/operand.cuh"
#include "harness.h"

namespace trunkline::cuda_model {
namespace {

enum class Mistake {
  none,
  no_wait_for_copy,
  no_wait_for_slot,
  no_wait_for_wgmma,
  early_release,
  no_release,
  too_few_bytes,
  no_hold,
  no_proxy_fence,
  no_wgmma_fence,
  reused_a_registers,
  written_accumulator,
  idle_warp,
  surplus_copy,
};

constexpr int kRounds = 4;
constexpr uint16_t kOne = 0x3F80;

struct Pipe {
  cuda::Tile<64, 64> q;
  cuda::Tile<64, 64> kv;
  ptx::Barrier q_full;
  ptx::Barrier kv_full;
  ptx::Barrier kv_empty;
};

void produce(Pipe& pipe, const CUtensorMap& map, const uint16_t* ones, Mistake mistake) {
  const int lane = ptx::thread_index() % 32;
  for (int chunk = lane; chunk < 64 * 8; chunk += 32) {
    ptx::copy_16_bytes(pipe.q.packet_at(chunk / 8, chunk % 8), ones, true);
  }
  if (mistake != Mistake::no_hold) ptx::hold_for_copies(pipe.q_full);
  ptx::arrive(pipe.q_full);
  if (lane != 0) return;
  for (int round = 0; round < kRounds + (mistake == Mistake::surplus_copy); ++round) {
    if (mistake != Mistake::no_wait_for_slot) ptx::wait(pipe.kv_empty, ~round & 1);
    ptx::arrive_expecting(pipe.kv_full,
                          sizeof(pipe.kv) / (mistake == Mistake::too_few_bytes ? 2 : 1));
    ptx::copy_box(&pipe.kv, map, {0, 0, 0, 0}, pipe.kv_full);
  }
}

float consume(Pipe& pipe, Mistake mistake) {
  const cuda::sm90::Operand q(pipe.q);
  const cuda::sm90::Operand kv(pipe.kv);
  ptx::wait(pipe.q_full, 0);
  if (mistake != Mistake::no_proxy_fence) ptx::fence_async_proxy();
  float d[32] = {};
  for (int round = 0; round < kRounds; ++round) {
    uint32_t a[4];
    std::fill_n(a, 4, kOne * 0x10001U);
    if (mistake != Mistake::no_wait_for_copy) ptx::wait(pipe.kv_full, round & 1);
    if (mistake != Mistake::no_wgmma_fence) ptx::wgmma_fence();
    ptx::wgmma_from_shared<Bf16, 64>(d, q.across_columns(0), kv.across_columns(0), true);
    if (mistake != Mistake::idle_warp || ptx::thread_index() < 96) {
      ptx::wgmma_from_registers<Bf16, 64>(d, a, kv.across_rows(0, 0));
    }
    if (mistake == Mistake::reused_a_registers) a[0] = 0;
    ptx::wgmma_commit();
    if (mistake == Mistake::written_accumulator) d[5] = 0;
    if (mistake == Mistake::early_release) ptx::arrive(pipe.kv_empty);
    if (mistake == Mistake::no_wait_for_wgmma && round == kRounds - 1) break;
    ptx::wgmma_wait<0>();
    if (mistake != Mistake::early_release && mistake != Mistake::no_release) {
      ptx::arrive(pipe.kv_empty);
    }
  }
  return d[0];
}

__global__ void pipeline(const CUtensorMap map, const uint16_t* ones, Mistake mistake, float* out) {
  Pipe& pipe = shared_as<Pipe>();
  const int thread = ptx::thread_index();
  if (thread == 0) {
    ptx::init(pipe.q_full, 32);
    ptx::init(pipe.kv_full, 1);
    ptx::init(pipe.kv_empty, 128);
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
  if (thread >= 128) return produce(pipe, map, ones, mistake);
  out[thread] = consume(pipe, mistake);
}

std::string outcome_of(Mistake mistake, Order order, uint64_t seed = 0) {
  const ScopedMachine scope({.order = order, .seed = seed});
  const DeviceArray<uint16_t> ones(std::vector<uint16_t>(64 * 64, kOne));
  CUtensorMap map;
  Tensor{ones.data(), {64, 64, 1, 1}, {128, 8192, 8192}, {64, 64, 1, 1}}.encode(map);
  const DeviceArray<float> out(128);
  const cudaError_t error =
      run(pipeline, {160, sizeof(Pipe)}, map, ones.data(), mistake, out.data());
  if (error != cudaSuccess) return cudaGetErrorString(error);
  const std::vector<float> sums = out.read();
  if (std::any_of(sums.begin(), sums.end(), [](float sum) { return sum != sum; })) return "poison";
  return sums == std::vector<float>(128, kRounds * 2 * 16) ? "right" : "wrong";
}

void expect_mention(const std::string& text, const char* part) {
  EXPECT_PRED_FORMAT2(testing::IsSubstring, part, text);
}

TEST(Faults, ASoundPipelinePassesInEveryOrder) {
  EXPECT_EQ(outcome_of(Mistake::none, Order::earliest), "right");
  EXPECT_EQ(outcome_of(Mistake::none, Order::latest), "right");
  for (int seed = 0; seed < 20; ++seed) {
    EXPECT_EQ(outcome_of(Mistake::none, Order::random, seed), "right");
  }
}

TEST(Faults, EachMistakeInAPipelineShowsInTheLatestOrder) {
  const std::pair<Mistake, const char*> cases[] = {
      {Mistake::no_wait_for_copy, "too many arrivals"},
      {Mistake::no_wait_for_slot, "too many arrivals"},
      {Mistake::no_wait_for_wgmma, "exits without waiting for its wgmma"},
      {Mistake::early_release, "poison"},
      {Mistake::no_release, "threads 128-128 wait for the mbarrier at shared offset 16400"},
      {Mistake::too_few_bytes, "lacks 0 of 1 arrivals and -4096 bytes"},
      {Mistake::no_hold, "exits with a cp.async"},
      {Mistake::no_proxy_fence, "no fence_async_proxy"},
      {Mistake::no_wgmma_fence, "needs a wgmma_fence"},
      {Mistake::reused_a_registers, "wrong"},
      {Mistake::written_accumulator, "wrote to a wgmma accumulator"},
      {Mistake::idle_warp, "differs from the rest of its warpgroup"},
      {Mistake::surplus_copy, "exits with copies in flight"},
  };
  for (const auto& [mistake, symptom] : cases) {
    expect_mention(outcome_of(mistake, Order::latest), symptom);
    EXPECT_EQ(outcome_of(Mistake::none, Order::latest), "right") << "after " << symptom;
  }
}

TEST(Faults, RandomOrdersDifferBySeedAndRepeat) {
  int caught = 0;
  for (int seed = 0; seed < 40; ++seed) {
    const std::string outcome = outcome_of(Mistake::surplus_copy, Order::random, seed);
    EXPECT_EQ(outcome_of(Mistake::surplus_copy, Order::random, seed), outcome);
    caught += outcome != "right";
  }
  EXPECT_GT(caught, 0);
  EXPECT_LT(caught, 40);
}

void expect_fault(Shape shape, const char* symptom, void (*kernel)()) {
  const cudaError_t error = run(kernel, shape);
  EXPECT_EQ(error, cudaErrorLaunchFailure);
  expect_mention(cudaGetErrorString(error), symptom);
}

TEST(Faults, ReadingBeforeACopyLandsGivesPoison) {
  static uint32_t seen;
  void (*kernel)() = [] {
    static const uint4 source = {1, 2, 3, 4};
    auto& [chunk, barrier] = shared_as<std::pair<uint4, ptx::Barrier>>();
    chunk = {};
    ptx::init(barrier, 1);
    ptx::copy_16_bytes(&chunk, &source, true);
    ptx::hold_for_copies(barrier);
    ptx::arrive(barrier);
    seen = chunk.x;
    ptx::wait(barrier, 0);
  };
  check(run(kernel, {1, 32}));
  EXPECT_EQ(seen, ~0U);
}

TEST(Faults, Divergence) {
  expect_fault({32}, "threads 0-30 wait for the rest of the warp in sync_warp", [] {
    if (ptx::thread_index() < 31) ptx::sync_warp();
  });
  expect_fault({32}, "executes shuffle while other lanes of its warp are in ballot",
               [] { ptx::thread_index() < 16 ? ptx::shuffle(0U, 0) : ptx::ballot(true); });
}

TEST(Faults, NamedBarriers) {
  expect_fault({64}, "the rest at barrier 3", [] { ptx::sync_some(3, 96); });
  expect_fault({96}, "disagree on the size of barrier 1",
               [] { ptx::sync_some(1, ptx::thread_index() / 32 == 1 ? 64 : 96); });
  expect_fault({32}, "barrier 16 for 32 threads", [] { ptx::sync_some(16, 32); });
  expect_fault({32}, "barrier 1 for 16 threads", [] { ptx::sync_some(1, 16); });
}

TEST(Faults, SharedAddresses) {
  expect_fault({32, 64}, "ldmatrix needs alignment to 16", [] {
    uint32_t matrices[4];
    ptx::load_matrices(matrices, shared_as<char[64]>() + 8);
  });
  expect_fault({1, 64}, "cp.async touches 16 bytes at offset 64",
               [] { ptx::copy_16_bytes(shared_as<char[64]>() + 64, nullptr, false); });
  expect_fault({128, 1024}, "wgmma touches", [] {
    const uint64_t tile = cuda::sm90::Operand(shared_as<cuda::Tile<8, 64>>()).across_columns(0);
    float d[32] = {};
    ptx::wgmma_fence();
    ptx::wgmma_from_shared<Bf16, 64>(d, tile, tile, false);
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
  });
  expect_fault({1, 8}, "is not initialised", [] { ptx::wait(shared_as<ptx::Barrier>(), 1); });
}

TEST(Faults, TmaOverwritesWhatLdmatrixRead) {
  const DeviceArray<uint16_t> source(std::vector<uint16_t>(64 * 64));
  static CUtensorMap map;
  Tensor{source.data(), {64, 64, 1, 1}, {128, 8192, 8192}, {64, 64, 1, 1}}.encode(map);
  expect_fault({32, sizeof(Pipe)}, "ldmatrix read there", [] {
    Pipe& pipe = shared_as<Pipe>();
    uint32_t matrices[4];
    ptx::load_matrices(matrices, pipe.kv.packet_at(ptx::thread_index(), 0));
    if (ptx::thread_index() == 0) ptx::copy_box(&pipe.kv, map, {0, 0, 0, 0}, pipe.kv_full);
  });
}

TEST(Faults, RegisterBudget) {
  expect_fault({128}, "not a multiple of 8", [] { ptx::shrink_registers<100>(); });
  expect_fault({384}, "registers, to grow from 168 to 240", [] {
    ptx::thread_index() < 128 ? ptx::shrink_registers<32>() : ptx::grow_registers<240>();
  });
  expect_fault({384}, "only part of warpgroup 0", [] {
    if (ptx::thread_index() < 32) ptx::shrink_registers<24>();
  });
}

TEST(Faults, Trap) {
  expect_fault({64}, "thread 40: executes trap", [] {
    if (ptx::thread_index() == 40) ptx::trap();
    ptx::sync_block();
  });
}

TEST(Faults, InstructionsThatTheGpuLacks) {
  for (const int major : {8, 10, 12}) {
    const ScopedMachine scope({.major = major});
    expect_fault({128}, "wgmma needs compute capability 9.0", [] { ptx::wgmma_fence(); });
    expect_fault({128}, "setmaxnreg needs", [] { ptx::shrink_registers<24>(); });
  }
  const ScopedMachine scope({.major = 8, .minor = 9});
  expect_fault({1}, "fence.proxy.async needs", [] { ptx::fence_async_proxy(); });
  expect_fault({1, 8}, "expect_tx needs",
               [] { ptx::arrive_expecting(shared_as<ptx::Barrier>(), 16); });
  expect_fault({1, 8}, "TMA needs", [] {
    ptx::copy_box(nullptr, {}, {0, 0, 0, 0}, shared_as<ptx::Barrier>());
  });
  EXPECT_EQ(run(ptx::wait_for_prior_kernel, {.threads = 1, .starts_early = true}),
            cudaErrorNotSupported);
}

TEST(Faults, StartingEarlyWithoutWaiting) {
  expect_fault({.threads = 32, .starts_early = true}, "never calls wait_for_prior_kernel", [] {});
}

}  // namespace
}  // namespace trunkline::cuda_model
