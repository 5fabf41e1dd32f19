#include "device/warp.h"

#include "cuda/ptx/thread.cuh"
#include "device/block.h"

namespace trunkline::cuda_model {

bool Warp::join(std::string_view instruction, void* operands) {
  Scheduler& scheduler = block().scheduler;
  if (joined_ == 0) instruction_ = instruction;
  if (instruction.data() != instruction_.data() && instruction != instruction_) {
    fault("executes ", instruction, " while other lanes of its warp are in ", instruction_);
  }
  operands_[scheduler.thread() % kWarpThreads] = operands;
  if (++joined_ < kWarpThreads) {
    scheduler.wait(waiters_, [this] { return text("the rest of the warp in ", instruction_); });
    return false;
  }
  joined_ = 0;
  scheduler.wake(waiters_);
  return true;
}

uint64_t shuffle_bits(uint64_t bits, int from_lane) {
  struct {
    uint64_t sent;
    int from_lane;
    uint64_t received;
  } mine{bits, from_lane & (kWarpThreads - 1), 0};
  block().warp().collective("shuffle", mine, [](auto of) {
    for (int lane = 0; lane < kWarpThreads; ++lane) of(lane).received = of(of(lane).from_lane).sent;
  });
  return mine.received;
}

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

using cuda_model::block;
using cuda_model::kWarpThreads;

void sync_warp() { block().warp().converge("sync_warp"); }

uint32_t ballot(bool vote) {
  uint32_t mine = vote;
  block().warp().collective("ballot", mine, [](auto of) {
    uint32_t votes = 0;
    for (int lane = 0; lane < kWarpThreads; ++lane) votes |= of(lane) << lane;
    for (int lane = 0; lane < kWarpThreads; ++lane) of(lane) = votes;
  });
  return mine;
}

}  // namespace trunkline::ptx
