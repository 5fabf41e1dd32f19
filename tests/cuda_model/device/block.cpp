#include "device/block.h"

#include <utility>

#include "cuda/ptx/math.cuh"
#include "cuda/ptx/thread.cuh"

namespace trunkline::cuda_model {

Block::Block(Grid& grid, SharedMemory& shared, int index, Order order, uint32_t seed)
    : grid(grid),
      index(index),
      scheduler(grid.threads, order, seed),
      shared(shared),
      registers(ceil_div(grid.threads, kWarpThreads)),
      warps_(ceil_div(grid.threads, kWarpThreads)) {}

void Block::run(const std::function<void()>& kernel) {
  running_block = this;
  shared.reset();
  scheduler.run([&] {
    kernel();
    ++exited_;
    release_if_all_synced();
  });
  check_exit();
}

bool Block::sync(bool vote) {
  ++synced_;
  has_vote_ = has_vote_ || vote;
  release_if_all_synced();
  if (synced_ == 0) {
    scheduler.yield();
  } else {
    scheduler.wait(syncing_, [] { return "the rest of the block in sync_block"; });
  }
  return had_vote_;
}

void Block::sync_some(int name, int threads) {
  if (name < 1 || name > 15 || threads % kWarpThreads != 0) {
    fault("barrier ", name, " for ", threads, " threads does not exist");
  }
  NamedBarrier& barrier = named_barriers_[name];
  if (barrier.arrived == 0) barrier.expected = threads;
  if (barrier.expected != threads) fault("threads disagree on the size of barrier ", name);
  if (++barrier.arrived < threads) {
    return scheduler.wait(barrier.waiters, [=] { return text("the rest at barrier ", name); });
  }
  barrier.arrived = 0;
  scheduler.wake(barrier.waiters);
  scheduler.yield();
}

// As in the hardware, the barrier does not wait for threads that have exited.
void Block::release_if_all_synced() {
  if (synced_ + exited_ < grid.threads) return;
  synced_ = 0;
  had_vote_ = std::exchange(has_vote_, false);
  scheduler.wake(syncing_);
}

void Block::check_exit() const {
  registers.check_warpgroups_agree();
  for (const auto& [number, warpgroup] : warpgroups_) {
    if (!warpgroup.idle()) fault("warpgroup ", number, " exits without waiting for its wgmma");
  }
  for (const auto& [thread, copies] : copies_) {
    if (!copies.idle()) fault("exits with a cp.async of thread ", thread, " in flight");
  }
  if (scheduler.has_operations_in_flight()) fault("exits with copies in flight");
}

void require_ada_or_later(const char* instruction) {
  if (machine().major * 10 + machine().minor < 89) {
    fault(instruction, " needs compute capability 8.9 or later");
  }
}

void require_hopper(const char* instruction) {
  if (machine().major != 9) fault(instruction, " needs compute capability 9.0");
}

void require_hopper_or_later(const char* instruction) {
  if (machine().major < 9) fault(instruction, " needs compute capability 9.0 or later");
}

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

using cuda_model::block;

int thread_index() { return block().scheduler.thread(); }
int block_index() { return block().index; }
int block_count() { return block().grid.blocks; }
int block_threads() { return block().grid.threads; }
void trap() { cuda_model::fault("executes trap"); }
void sync_block() { block().sync(false); }
bool sync_block_any(bool vote) { return block().sync(vote); }
void sync_some(int name, int threads) { block().sync_some(name, threads); }
void wait_for_prior_kernel() { block().grid.waited_for_prior_kernel = true; }

}  // namespace trunkline::ptx
