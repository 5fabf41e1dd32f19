#include "device/scheduler.h"

#include <algorithm>
#include <memory>

#include "device/fiber.h"

namespace trunkline::cuda_model {
namespace {

// About two collectives of one warp: long enough to get ahead, short enough to interleave.
constexpr int kSwitchesPerPerturbation = 64;

// Mapping a stack costs more than running most threads, so all blocks use the same fibers.
Fiber& fiber_of(int thread) {
  static std::unique_ptr<Fiber> fibers[kMaxBlockThreads];
  if (!fibers[thread]) fibers[thread] = std::make_unique<Fiber>();
  return *fibers[thread];
}

}  // namespace

Scheduler::Scheduler(int threads, Order order, uint32_t seed)
    : order_(order), random_(seed), suspended_(threads) {}

void Scheduler::run(const std::function<void()>& body) {
  const std::function<void()> job = [&] {
    try {
      body();
    } catch (const Fault& caught) {
      if (!fault_) fault_ = {text("thread ", running_, ": ", caught.message)};
    }
  };
  const int threads = static_cast<int>(suspended_.size());
  for (int thread = 0; thread < threads; ++thread) {
    fiber_of(thread).assign(job);
    ready_.insert(thread);
  }

  try {
    do {
      run_until_stalled();
    } while (!fault_ && complete_awaited());
  } catch (const Fault& caught) {
    fault_ = caught;
  }
  if (!fault_) {
    if (std::count(suspended_.begin(), suspended_.end(), nullptr) == threads) return;
    fault_ = {describe_deadlock()};
  }

  for (running_ = 0; running_ < threads; ++running_) {
    if (suspended_[running_] != nullptr) fiber_of(running_).resume();
  }
  throw *fault_;
}

void Scheduler::run_until_stalled() {
  while (!ready_.empty() && !fault_) {
    if (order_ == Order::random && random_() % kSwitchesPerPerturbation == 0) perturb();
    const int warp = first_of(ready_.warps(), favourite_warp_);
    running_ = warp * kWarpThreads + first_of(ready_.lanes(warp), favourite_lane_);
    ready_.erase(running_);
    fiber_of(running_).resume();
  }
}

void Scheduler::perturb() {
  favourite_warp_ = static_cast<int>(random_() % suspended_.size() / kWarpThreads);
  favourite_lane_ = static_cast<int>(random_() % kWarpThreads);
  if (!in_flight_.empty()) complete(in_flight_.begin() + random_() % in_flight_.size());
}

int Scheduler::first_of(uint32_t members, int favourite) const {
  if (order_ == Order::latest) return 31 - std::countl_zero(members);
  return (favourite + std::countr_zero(std::rotr(members, favourite))) % 32;
}

// An operation that nobody waits for stays in flight, which is what exposes a missing wait.
bool Scheduler::complete_awaited() {
  const auto awaited = std::find_if(in_flight_.begin(), in_flight_.end(),
                                    [](const Operation& each) { return !each.waiters->empty(); });
  if (awaited == in_flight_.end()) return false;
  complete(awaited);
  return true;
}

void Scheduler::complete(std::vector<Operation>::iterator operation) {
  const std::function<void()> action = std::move(operation->complete);
  in_flight_.erase(operation);
  action();
}

bool Scheduler::completes_at_once() {
  return order_ == Order::earliest || (order_ == Order::random && random_() % 4 == 0);
}

void Scheduler::start(const ThreadSet& waiters, std::function<void()> complete) {
  if (completes_at_once()) return complete();
  in_flight_.push_back({&waiters, std::move(complete)});
}

void Scheduler::wait(ThreadSet& waiters, const Reason& reason) {
  waiters.insert(running_);
  suspended_[running_] = &reason;
  fiber_of(running_).suspend();
  suspended_[running_] = nullptr;
  if (fault_) throw Fault{};  // unwinds this thread, so that its fiber can serve another block
}

void Scheduler::yield() {
  wait(ready_, [] { return "their turn"; });
}

std::string Scheduler::describe_deadlock() const {
  std::vector<std::string> states;
  for (const Reason* reason : suspended_) {
    states.push_back(reason != nullptr ? "wait for " + (*reason)() : "have exited");
  }
  std::string report = "deadlock";
  for (size_t first = 0, end = 0; first < states.size(); first = end) {
    while (end < states.size() && states[end] == states[first]) ++end;
    report += text("\n  threads ", first, "-", end - 1, " ", states[first]);
  }
  return report;
}

}  // namespace trunkline::cuda_model
