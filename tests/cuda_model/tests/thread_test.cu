// Collectives, barriers, atomics and conversions.
#include <algorithm>
#include <cmath>
#include <cstdlib>

#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/math.cuh"
#include "harness.h"

namespace trunkline::cuda_model {
namespace {

TL_INSTRUCTION_SUITE(Threads);

struct Exchanged {
  uint32_t votes;
  int rotated;
  int64_t mirrored;
};

__global__ void exchange(Exchanged* out) {
  const int thread = ptx::thread_index();
  out[thread] = {ptx::ballot(thread % 32 <= thread / 32), ptx::shuffle(thread, thread + 3),
                 ptx::shuffle_xor(int64_t{thread} << 40, 5)};
}

TEST_P(Threads, CollectivesStayWithinTheirWarp) {
  const DeviceArray<Exchanged> out(96);
  check(run(exchange, {96}, out.data()));
  int thread = 0;
  for (const Exchanged& got : out.read()) {
    EXPECT_EQ(got.votes, (2U << thread / 32) - 1);
    EXPECT_EQ(got.rotated, thread / 32 * 32 + (thread + 3) % 32);
    EXPECT_EQ(got.mirrored, int64_t{thread++ ^ 5} << 40);
  }
}

__global__ void reverse_all(int* out) {
  auto& values = shared_as<int[64]>();
  const int thread = ptx::thread_index();
  ptx::launch_dependents();
  ptx::wait_for_prior_kernel();
  if (thread >= 64) return;
  values[thread] = (ptx::block_count() - 1 - ptx::block_index()) * 64 + thread;
  ptx::sync_block();
  out[ptx::block_index() * 64 + thread] = values[63 - thread];
}

TEST_P(Threads, SyncBlockWaitsForAllThatHaveNotExited) {
  const DeviceArray<int> out(192);
  int major = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0));
  check(run(reverse_all, {96, 256, 3, major >= 9}, out.data()));
  int expected = 192;
  for (const int got : out.read()) EXPECT_EQ(got, --expected);
}

// In round r, only thread `voters[r]` votes.
__global__ void poll(const int* voters, int rounds, int* outcomes) {
  int bits = 0;
  for (int round = 0; round < rounds; ++round) {
    bits |= (ptx::sync_block_any(ptx::thread_index() == voters[round]) ? 1 : 0) << round;
  }
  outcomes[ptx::thread_index()] = bits;
}

TEST_P(Threads, SyncBlockAnyTellsEveryThreadOfThisRoundsVote) {
  const DeviceArray<int> voters(std::vector<int>{-1, 95, -1, 0, 40, -1});
  const DeviceArray<int> outcomes(96);
  check(run(poll, {96}, voters.data(), 6, outcomes.data()));
  EXPECT_EQ(outcomes.read(), std::vector<int>(96, 0b011010));
}

// Warps i and i + 4 trade values, for a number of rounds that no other pair shares. Warp 8 idles.
__global__ void trade_in_pairs(int* sums) {
  auto& values = shared_as<int[256]>();
  const int thread = ptx::thread_index();
  if (thread < 256) {
    const int pair = thread / 32 % 4;
    int sum = 0;
    for (int round = 0; round <= pair; ++round) {
      values[thread] = thread + 1000 * round;
      ptx::sync_some(12 + pair, 64);
      sum += values[thread ^ 128];
      ptx::sync_some(12 + pair, 64);
    }
    sums[thread] = sum;
  }
  ptx::sync_block();
}

TEST_P(Threads, SyncSomeWaitsOnlyForThoseOfItsName) {
  const DeviceArray<int> sums(256);
  check(run(trade_in_pairs, {288, 1024}, sums.data()));
  int thread = 0;
  for (const int got : sums.read()) {
    const int rounds = thread / 32 % 4 + 1;
    EXPECT_EQ(got, rounds * (thread++ ^ 128) + 500 * rounds * (rounds - 1));
  }
}

struct Totals {
  int32_t sum;
  int32_t largest;
};

// Each block gathers in shared memory, then adds to the totals in global memory.
__global__ void accumulate(Totals* all) {
  Totals& ours = shared_as<Totals>();
  const int thread = ptx::thread_index();
  const int value = -1 - (ptx::block_index() * ptx::block_threads() + thread);
  if (thread == 0) ours = {0, INT32_MIN};
  ptx::sync_block();
  ptx::atomic_add(ours.sum, value);
  ptx::atomic_max(ours.largest, value == -100 ? 7 : value);
  ptx::sync_block();
  if (thread != 0) return;
  ptx::atomic_add(all->sum, ours.sum);
  ptx::atomic_max(all->largest, ours.largest);
}

TEST_P(Threads, AtomicsAreSignedAndReachSharedAndGlobalMemory) {
  const DeviceArray<Totals> all(std::vector<Totals>{{0, -1000}});
  check(run(accumulate, {80, sizeof(Totals), 5}, all.data()));
  EXPECT_EQ(all.read()[0].sum, -400 * 401 / 2);
  EXPECT_EQ(all.read()[0].largest, 7);
}

__global__ void draw_tickets(int32_t* next, int32_t* tickets) {
  tickets[ptx::block_index() * 40 + ptx::thread_index()] = ptx::atomic_add(*next, 3);
}

TEST_P(Threads, AtomicAddReturnsWhatItFound) {
  const DeviceArray<int32_t> next(std::vector<int32_t>{5});
  const DeviceArray<int32_t> drawn(80);
  check(run(draw_tickets, {40, 0, 2}, next.data(), drawn.data()));
  std::vector<int32_t> tickets = drawn.read();
  std::sort(tickets.begin(), tickets.end());
  for (int i = 0; i < 80; ++i) EXPECT_EQ(tickets[i], 5 + 3 * i);
}

__global__ void trap_in(int thread) {
  if (ptx::thread_index() == thread) ptx::trap();
}

// A GPU is of no more use to a process after a trap.
TEST_P(Threads, ATrapFailsTheLaunch) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EQ(run(trap_in, {64}, 64), cudaSuccess);
  EXPECT_EXIT(std::_Exit(run(trap_in, {64}, 40) == cudaSuccess ? 0 : 1), testing::ExitedWithCode(1),
              "");
}

struct Mailbox {
  ptx::Barrier full;
  ptx::Barrier empty;
  int letter;
};

__global__ void relay(int letters, int* sums) {
  Mailbox& box = shared_as<Mailbox>();
  const int thread = ptx::thread_index();
  if (thread == 0) {
    ptx::init(box.full, 1);
    ptx::init(box.empty, 8);
  }
  ptx::sync_block();
  if (thread < 128) {
    for (int i = 0; thread == 0 && i < letters; ++i) {
      ptx::wait(box.empty, ~i & 1);
      box.letter = i;
      ptx::arrive(box.full);
    }
  } else {
    int sum = 0;
    for (int i = 0; i < letters; ++i) {
      ptx::wait(box.full, i & 1);
      sum += box.letter;
      ptx::sync_warp();
      if (thread % 32 == 0) ptx::arrive(box.empty);
    }
    sums[thread - 128] = sum;
  }
}

TEST_P(Threads, BarrierPhasesAlternateBetweenSpecialisedWarps) {
  const DeviceArray<int> sums(256);
  check(run(relay, {384, sizeof(Mailbox)}, 10, sums.data()));
  EXPECT_EQ(sums.read(), std::vector<int>(256, 45));
}

struct Rounding {
  float value;
  uint16_t bf16;
  uint16_t fp16;
};

__global__ void round_to_16_bits(Rounding* cases) {
  Rounding& mine = cases[ptx::thread_index()];
  mine.bf16 = static_cast<uint16_t>(ptx::pack<Bf16>(mine.value, 7));
  mine.fp16 = static_cast<uint16_t>(ptx::pack<Fp16>(7, mine.value) >> 16);
}

TEST_P(Threads, PackRoundsToNearestEven) {
  const std::vector<Rounding> expected = {
      {-0.0F, 0x8000, 0x8000},        {0x1.01p0F, 0x3F80, 0x3C04},  {0x1.03p0F, 0x3F82, 0x3C0C},
      {0x1.002p0F, 0x3F80, 0x3C00},   {0x1.006p0F, 0x3F80, 0x3C02}, {65519, 0x4780, 0x7BFF},
      {65520, 0x4780, 0x7C00},        {0x1p-25F, 0x3300, 0x0000},   {-0x3p-25F, 0xB3C0, 0x8002},
      {0x1.FFFp-15F, 0x3880, 0x0400}, {-kInfinity, 0xFF80, 0xFC00}, {NAN, 0x7FFF, 0x7FFF}};
  const DeviceArray<Rounding> cases(expected);
  check(run(round_to_16_bits, {static_cast<unsigned>(expected.size())}, cases.data()));
  auto want = expected.begin();
  for (const Rounding& got : cases.read()) {
    EXPECT_EQ(got.bf16, want->bf16) << got.value;
    EXPECT_EQ(got.fp16, want++->fp16) << got.value;
  }
}

__global__ void evaluate(float* out) {
  out[0] = ptx::widen(Bf16{0xC0A0});
  out[1] = ptx::widen(Fp16{0xC500});
  out[2] = ptx::widen(Fp16{0x0003});
  out[3] = ptx::widen(Fp16{0x7C00});
  out[4] = ptx::exp2(-kInfinity);
  out[5] = ptx::exp2(-127);
  out[6] = ptx::exp2(0);
  out[7] = static_cast<float>(ptx::count_bits(0x8000'0103));
}

TEST_P(Threads, ArithmeticAtItsEdges) {
  const DeviceArray<float> out(8);
  check(run(evaluate, {1}, out.data()));
  EXPECT_EQ(out.read(), (std::vector<float>{-5, -5, 0x3p-24F, kInfinity, 0, 0, 1, 4}));
}

__global__ void invert(float* values) {
  values[ptx::thread_index()] = ptx::reciprocal(values[ptx::thread_index()]);
}

TEST_P(Threads, ReciprocalFlushesSubnormalValues) {
  const DeviceArray<float> values({1, -0.0F, kInfinity, 0x1p-127F, 0x1p127F, 3});
  check(run(invert, {6}, values.data()));
  std::vector<float> got = values.read();
  EXPECT_NEAR(got.back(), 1.0 / 3, 0x1p-25);
  got.pop_back();
  EXPECT_EQ(got, (std::vector<float>{1, -kInfinity, 0, kInfinity, 0}));
}

__global__ void permute(uint32_t* selectors) {
  uint32_t& mine = selectors[ptx::thread_index()];
  mine = ptx::permute_bytes(0x33A2'1180, 0xF766'5544, mine);
}

TEST_P(Threads, PermuteBytesPicksBytesOrTheirSigns) {
  const DeviceArray<uint32_t> selectors({0x3210, 0x4567, 0x5140, 0xFA98, 0xFFFF'0000});
  check(run(permute, {5}, selectors.data()));
  EXPECT_EQ(selectors.read(), (std::vector<uint32_t>{0x33A2'1180, 0x4455'66F7, 0x5511'4480,
                                                     0xFFFF'00FF, 0x8080'8080}));
}

template <class T>
__global__ void multiply(uint32_t* a, const uint32_t* b) {
  const int i = ptx::thread_index();
  a[i] = ptx::multiply_pairs<T>(a[i], b[i]);
}

template <class T>
std::vector<uint32_t> products(const std::vector<uint32_t>& a, const std::vector<uint32_t>& b) {
  const DeviceArray<uint32_t> out(a);
  check(run(multiply<T>, {static_cast<unsigned>(a.size())}, out.data(),
            DeviceArray<uint32_t>(b).data()));
  return out.read();
}

// The halves are: a subnormal factor and a negative zero; two ties; overflow and a subnormal
// result.
TEST_P(Threads, MultiplyPairsRoundsToNearestEvenAndKeepsSubnormalValues) {
  EXPECT_EQ(products<Bf16>({0x0010'8000, 0x3F81'3F83, 0x7F00'0080},
                           {0x7B80'3F80, 0x3FC0'3FC0, 0x4000'3F00}),
            (std::vector<uint32_t>{0x3B00'8000, 0x3FC2'3FC4, 0x7F80'0040}));
  EXPECT_EQ(products<Fp16>({0x0080'8000, 0x3C01'3C03, 0x7800'0400},
                           {0x5C00'3C00, 0x3E00'3E00, 0x4000'3800}),
            (std::vector<uint32_t>{0x1800'8000, 0x3E02'3E04, 0x7C00'0200}));
}

}  // namespace
}  // namespace trunkline::cuda_model
