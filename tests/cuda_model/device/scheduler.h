// Decides which of a block's threads runs next, and when asynchronous operations complete.
#pragma once

#include <functional>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include "cuda_model/control.h"
#include "device/fault.h"
#include "device/fiber.h"
#include "device/thread_set.h"

namespace trunkline::cuda_model {

/// Says what a thread waits for, should that end in a deadlock. It only refers to its function.
class Reason {
 public:
  template <class Describe>
  Reason(const Describe& describe)  // NOLINT(google-explicit-constructor)
      : function_(&describe), call_([](const void* function) -> std::string {
          return (*static_cast<const Describe*>(function))();
        }) {}

  std::string operator()() const { return call_(function_); }

 private:
  const void* function_;
  std::string (*call_)(const void*);
};

/// Warps have strict priorities, so that one gets as far ahead of the others as the kernel's
/// synchronisation lets it. Taking turns would hide most races.
class Scheduler {
 public:
  Scheduler(int threads, Order order, uint32_t seed);

  /// Runs `body` on every thread. Throws the first `Fault`, after unwinding them all.
  void run(const std::function<void()>& body);

  int thread() const { return running_; }

  /// Puts the running thread to sleep among `waiters`, at no cost until they are woken.
  void wait(ThreadSet& waiters, Reason reason);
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

  struct Thread {
    Fiber* fiber = nullptr;  // null before it starts and after it exits
    const Reason* reason = nullptr;
  };

  void serve(Fiber& self);
  /// Makes the first ready thread the running one, if there is one and nothing has gone wrong.
  bool choose_next();
  Fiber& fiber_of_running();
  void perturb();
  int first_of(uint32_t members, int favourite) const;
  bool complete_awaited();
  void complete(std::vector<Operation>::iterator operation);
  std::string describe_deadlock() const;

  Order order_;
  std::minstd_rand random_;
  int favourite_warp_ = 0;
  int favourite_lane_ = 0;
  int switches_to_perturbation_ = 0;
  int running_ = 0;
  int exited_ = 0;
  const std::function<void()>* body_ = nullptr;
  Fiber host_;
  ThreadSet ready_;
  std::vector<Thread> threads_;
  std::vector<Operation> in_flight_;
  std::optional<Fault> fault_;
};

}  // namespace trunkline::cuda_model
