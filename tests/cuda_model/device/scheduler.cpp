#include "device/scheduler.h"

#include <algorithm>
#include <deque>

namespace trunkline::cuda_model {
namespace {

// About two collectives of one warp: long enough to get ahead, short enough to interleave.
constexpr int kSwitchesPerPerturbation = 64;

// Mapping a stack costs more than running most threads, so all blocks use the same fibers.
std::deque<Fiber> all_fibers;
std::vector<Fiber*> idle_fibers;

Scheduler* active = nullptr;

}  // namespace

Scheduler::Scheduler(int threads, Order order, uint32_t seed)
    : order_(order), random_(seed), threads_(threads) {}

void Scheduler::run(const std::function<void()>& body) {
  active = this;
  body_ = &body;
  const int threads = static_cast<int>(threads_.size());
  ready_ = ThreadSet::first(threads);

  try {
    do {
      if (choose_next()) host_.switch_to(fiber_of_running());
    } while (!fault_ && complete_awaited());
  } catch (const Fault& caught) {
    fault_ = caught;
  }
  if (!fault_) {
    if (exited_ == threads) return;
    fault_ = {describe_deadlock()};
  }

  for (running_ = 0; running_ < threads; ++running_) {
    if (threads_[running_].fiber != nullptr) host_.switch_to(*threads_[running_].fiber);
  }
  throw *fault_;
}

// Threads that end without ever waiting follow one another on one stack, with no switch at all.
void Scheduler::serve(Fiber& self) {
  bool more = true;
  while (more && threads_[running_].fiber == nullptr) {
    threads_[running_].fiber = &self;
    try {
      (*body_)();
    } catch (const Fault& caught) {
      if (!fault_) fault_ = {text("thread ", running_, ": ", caught.message)};
    }
    threads_[running_].fiber = nullptr;
    ++exited_;
    more = choose_next();
  }
  idle_fibers.push_back(&self);
  self.switch_to(more ? *threads_[running_].fiber : host_);
}

inline bool Scheduler::choose_next() {
  if (ready_.empty()) return false;
  if (order_ == Order::random && --switches_to_perturbation_ <= 0 && !fault_) perturb();
  if (fault_) return false;
  const int warp = first_of(ready_.warps(), favourite_warp_);
  running_ = warp * kWarpThreads + first_of(ready_.lanes(warp), favourite_lane_);
  ready_.erase(running_);
  return true;
}

inline Fiber& Scheduler::fiber_of_running() {
  if (Fiber* started = threads_[running_].fiber) return *started;
  if (idle_fibers.empty()) return all_fibers.emplace_back([](Fiber& self) { active->serve(self); });
  Fiber& idle = *idle_fibers.back();
  idle_fibers.pop_back();
  return idle;
}

void Scheduler::perturb() {
  switches_to_perturbation_ = std::geometric_distribution(1.0 / kSwitchesPerPerturbation)(random_);
  favourite_warp_ = static_cast<int>(random_() % threads_.size() / kWarpThreads);
  favourite_lane_ = static_cast<int>(random_() % kWarpThreads);
  if (in_flight_.empty()) return;
  try {
    complete(in_flight_.begin() + random_() % in_flight_.size());
  } catch (const Fault& caught) {
    fault_ = caught;  // it is not the fault of the thread whose stack this is
  }
}

inline int Scheduler::first_of(uint32_t members, int favourite) const {
  if (order_ == Order::latest) return 31 - std::countl_zero(members);
  return (favourite + std::countr_zero(std::rotr(members, favourite))) & 31;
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

// The switch goes straight to the next thread. That mostly stopped at the same place in the kernel,
// so the processor predicts its returns.
void Scheduler::wait(ThreadSet& waiters, Reason reason) {
  waiters.insert(running_);
  Thread& self = threads_[running_];
  self.reason = &reason;
  Fiber& next = choose_next() ? fiber_of_running() : host_;
  if (&next != self.fiber) self.fiber->switch_to(next);
  if (fault_) throw Fault{};  // unwinds this thread, so that its fiber can serve another block
}

void Scheduler::yield() {
  wait(ready_, [] { return "their turn"; });
}

std::string Scheduler::describe_deadlock() const {
  std::vector<std::string> states;
  for (const Thread& thread : threads_) {
    states.push_back(thread.fiber != nullptr ? "wait for " + (*thread.reason)() : "have exited");
  }
  std::string report = "deadlock";
  for (size_t first = 0, end = 0; first < states.size(); first = end) {
    while (end < states.size() && states[end] == states[first]) ++end;
    report += text("\n  threads ", first, "-", end - 1, " ", states[first]);
  }
  return report;
}

}  // namespace trunkline::cuda_model
