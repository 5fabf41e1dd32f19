// cp.async.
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

TEST_P(Copies, CpAsyncCanHoldABarrier) { expect_gather(16, true); }
TEST_P(Copies, CpAsyncCanBeAwaited) { expect_gather(16, false); }
TEST_P(Copies, CpAsyncWritesZerosUnlessItReads) { expect_gather(11, true); }

}  // namespace
}  // namespace trunkline::cuda_model
