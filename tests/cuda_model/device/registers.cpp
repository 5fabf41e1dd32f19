#include "device/registers.h"

#include <algorithm>

#include "cuda/ptx/thread.cuh"
#include "device/block.h"

namespace trunkline::cuda_model {
namespace {

constexpr int kSmRegisters = 64 << 10;
constexpr int kFewest = 24;
constexpr int kMost = 256;
constexpr int kGranule = 8;

void set_registers(const char* instruction, void (RegisterPool::*change)(int), int registers) {
  require_hopper("setmaxnreg");
  if (registers < kFewest || registers > kMost || registers % kGranule != 0) {
    fault(instruction, " to ", registers, ", not a multiple of 8 from 24 to 256");
  }
  Warp& warp = block().warp();
  warp.collective(instruction, registers, [&](auto) { (block().registers.*change)(registers); });
  warp.converge(instruction);  // the lane that acts for the warp may have had to wait
}

}  // namespace

RegisterPool::RegisterPool(int warps)
    : held_(warps, std::min(kSmRegisters / (warps * kWarpThreads) / kGranule * kGranule, kMost)) {}

int& RegisterPool::held_by_running_warp() { return held_[ptx::thread_index() / kWarpThreads]; }

void RegisterPool::shrink(int registers) {
  int& held = held_by_running_warp();
  if (registers > held) fault("shrink_registers from ", held, " up to ", registers);
  spare_ += held - registers;
  held = registers;
  block().scheduler.wake(waiters_);
}

void RegisterPool::grow(int registers) {
  int& held = held_by_running_warp();
  if (registers < held) fault("grow_registers from ", held, " down to ", registers);
  while (spare_ < registers - held) {
    block().scheduler.wait(waiters_, [&] {
      return text("registers, to grow from ", held, " to ", registers, " with ", spare_, " spare");
    });
  }
  spare_ -= registers - held;
  held = registers;
}

void RegisterPool::check_warpgroups_agree() const {
  for (size_t warp = 0; warp < held_.size(); ++warp) {
    if (held_[warp] != held_[warp - warp % kWarpgroupWarps]) {
      fault("only part of warpgroup ", warp / kWarpgroupWarps, " changed its registers");
    }
  }
}

void shrink_registers(int registers) {
  set_registers("shrink_registers", &RegisterPool::shrink, registers);
}

void grow_registers(int registers) {
  set_registers("grow_registers", &RegisterPool::grow, registers);
}

}  // namespace trunkline::cuda_model
