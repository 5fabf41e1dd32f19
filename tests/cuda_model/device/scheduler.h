// Decides which of a block's threads runs next, and when asynchronous operations complete.
#pragma once

#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "cuda_model/control.h"
#include "device/fault.h"
#include "device/thread_set.h"

namespace trunkline::cuda_model {

/// Warps have strict priorities, so that one gets as far ahead of the others as the kernel's
/// synchronisation lets it. Taking turns would hide most races.
class Scheduler {
 public:
  /// Says what a thread waits for, should that end in a deadlock.
  using Reason = std::function<std::string()>;

  Scheduler(int threads, Order order, uint32_t seed);

  /// Runs `body` on every thread. Throws the first `Fault`, after unwinding them all.
  void run(const std::function<void()>& body);

  int thread() const { return running_; }

  /// Puts the running thread to sleep among `waiters`, at no cost until they are woken.
  void wait(ThreadSet& waiters, const Reason& reason);
  void wake(ThreadSet& waiters) { ready_.take_all(waiters); }

  /// Lets any ready thread of higher priority run first.
  void yield();

  /// Whether an operation that is issued now should complete straight away.
  bool completes_at_once();

  /// Calls `complete` now or later; at the latest, when `waiters` need it and no thread can run.
  void start(const ThreadSet& waiters, std::function<void()> complete);
  bool has_operations_in_flight() const { return !in_flight_.empty(); }

 private:
  struct Operation {
    const ThreadSet* waiters;
    std::function<void()> complete;
  };

  void run_until_stalled();
  void perturb();
  int first_of(uint32_t members, int favourite) const;
  bool complete_awaited();
  void complete(std::vector<Operation>::iterator operation);
  std::string describe_deadlock() const;

  Order order_;
  std::minstd_rand random_;
  int favourite_warp_ = 0;
  int favourite_lane_ = 0;
  int running_ = 0;
  ThreadSet ready_;
  std::vector<const Reason*> suspended_;  // per thread; null unless it stopped midway
  std::vector<Operation> in_flight_;
  std::optional<Fault> fault_;
};

}  // namespace trunkline::cuda_model
