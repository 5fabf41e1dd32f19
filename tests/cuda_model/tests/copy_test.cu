// cp.async.
#include <algorithm>
#include <numeric>

#include "stage.cuh"

namespace trunkline::cuda_model {
namespace {

TL_INSTRUCTION_SUITE(Copies);

__global__ void gather(const uint16_t* in, int rows, bool hold, uint16_t* out) {
  Stage& stage = set_up(128);
  const int chunk = ptx::thread_index();
  ptx::copy_16_bytes(stage.tile.packet_at(chunk / 8, chunk % 8), in + chunk * 8, chunk / 8 < rows);
  hold ? ptx::hold_for_copies(stage.full) : ptx::wait_for_copies();
  ptx::arrive(stage.full);
  write_out(stage, out);
}

void expect_gather(int rows, bool hold) {
  std::vector<uint16_t> values = count_from_1(16 * 64);
  const DeviceArray<uint16_t> in(values);
  const DeviceArray<uint16_t> out(values.size());
  check(run(gather, {128, sizeof(Stage)}, in.data(), rows, hold, out.data()));
  std::fill(values.begin() + rows * 64, values.end(), 0);
  EXPECT_EQ(out.read(), values);
}

__global__ void reverse_words(const uint32_t* in, uint32_t* out) {
  auto* words = &shared_as<uint32_t>();
  const int lane = ptx::thread_index();
  ptx::copy_4_bytes(words + lane, in + 31 - lane, lane != 5);
  ptx::wait_for_copies();
  out[lane] = words[lane];
}

TEST_P(Copies, CpAsyncMovesSingleWords) {
  std::vector<uint32_t> values(32);
  std::iota(values.begin(), values.end(), 1);
  const DeviceArray<uint32_t> in(values);
  const DeviceArray<uint32_t> out(values.size());
  check(run(reverse_words, {32, 128}, in.data(), out.data()));
  std::reverse(values.begin(), values.end());
  values[5] = 0;
  EXPECT_EQ(out.read(), values);
}

TEST_P(Copies, CpAsyncCanHoldABarrier) { expect_gather(16, true); }
TEST_P(Copies, CpAsyncCanBeAwaited) { expect_gather(16, false); }
TEST_P(Copies, CpAsyncWritesZerosUnlessItReads) { expect_gather(11, true); }

}  // namespace
}  // namespace trunkline::cuda_model
