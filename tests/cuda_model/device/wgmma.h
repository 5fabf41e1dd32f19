// wgmma.
#pragma once

#include <algorithm>
#include <array>
#include <deque>
#include <optional>
#include <vector>

#include "cuda/ptx/wgmma.cuh"
#include "device/shared_memory.h"
#include "device/thread_set.h"

namespace trunkline::cuda_model {

/// Each thread goes through the same steps at its own pace. A batch can complete once all 128 have
/// committed it, and only then are its operands read. The methods act for the running thread.
class Warpgroup {
 public:
  void fence() { member().fenced = true; }
  void issue(const Wgmma& instruction, float* d, const uint32_t* a_registers);
  void commit();
  void wait(int pending);

  bool idle() const;

 private:
  /// One wgmma, or a commit.
  struct Step {
    std::optional<Wgmma> instruction;
    int threads = 0;
    std::array<const uint32_t*, kWarpgroupThreads> a_registers{};
    std::array<float*, kWarpgroupThreads> sums{};
    std::array<SharedMemory::Time, kWarpgroupWarps> proxy_fences{};

    /// Every warp reads all of B.
    SharedMemory::Time proxy_fence_for_b() const { return std::ranges::min(proxy_fences); }
  };

  /// From its first wgmma until the wait for its last, an accumulator lives here, and the kernel's
  /// registers hold poison.
  struct Accumulator {
    float* registers;
    std::vector<float> sums;
    int64_t last_batch;

    void give_back() const;
  };

  struct Member {
    bool fenced = false;
    int64_t steps = 0;
    int64_t batches = 0;
    std::vector<Accumulator> accumulators;

    Accumulator& borrow(float* registers, size_t count);
  };

  Member& member();
  Step& take_step(const std::optional<Wgmma>& instruction);
  void complete_oldest_batch();
  static void execute(const Step& step);
  static void execute_fp8(const Step& step);

  std::array<Member, kWarpgroupThreads> members_;
  std::deque<Step> steps_;
  int64_t completed_steps_ = 0;
  int64_t completed_batches_ = 0;
  ThreadSet waiters_;
};

}  // namespace trunkline::cuda_model
