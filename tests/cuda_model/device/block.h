// Everything that a running block holds. Only one runs at a time.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <vector>

#include "device/barrier.h"
#include "device/copy.h"
#include "device/registers.h"
#include "device/scheduler.h"
#include "device/shared_memory.h"
#include "device/warp.h"
#include "device/wgmma.h"

namespace trunkline::cuda_model {

struct Grid {
  int blocks;
  int threads;
  size_t shared_bytes;
  bool waited_for_prior_kernel = false;
};

class Block {
 public:
  Block(Grid& grid, SharedMemory& shared, int index, Order order, uint32_t seed);

  /// Throws a `Fault` if the kernel breaks a rule.
  void run(const std::function<void()>& kernel);

  /// Returns whether any thread voted.
  bool sync(bool vote);
  void sync_some(int name, int threads);

  // Those of the running thread.
  Warp& warp() { return warps_[scheduler.thread() / kWarpThreads]; }
  Warpgroup& warpgroup() { return warpgroups_[scheduler.thread() / kWarpgroupThreads]; }
  CopyQueue& copies() { return copies_[scheduler.thread()]; }

  Grid& grid;
  const int index;
  Scheduler scheduler;
  SharedMemory& shared;
  RegisterPool registers;
  std::deque<MBarrier> barriers;

 private:
  struct NamedBarrier {
    int expected = 0;
    int arrived = 0;
    ThreadSet waiters;
  };

  void release_if_all_synced();
  void check_exit() const;

  std::vector<Warp> warps_;
  std::map<int, Warpgroup> warpgroups_;  // maps, so that kernels with no use for them pay nothing
  std::map<int, CopyQueue> copies_;
  std::map<int, NamedBarrier> named_barriers_;
  int exited_ = 0;
  int synced_ = 0;
  bool has_vote_ = false;
  bool had_vote_ = false;  // at the last barrier, which all pass before the next can complete
  ThreadSet syncing_;
};

/// For what only sm_90a has.
void require_hopper(const char* instruction);
void require_hopper_or_later(const char* instruction);

inline Block* running_block = nullptr;
inline Block& block() { return *running_block; }

}  // namespace trunkline::cuda_model
