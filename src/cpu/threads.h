// Threads are OpenMP's, which PyTorch runs too, so two pools never spin against each other.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <mutex>
#include <optional>

namespace trunkline::cpu {

/// The most threads that a call may use now.
int thread_limit();

/// 0 follows OpenMP.
void set_thread_limit(int threads);

/// Is free in a forked child, where the thread that held it does not exist.
class ForkSafeMutex {
 public:
  ForkSafeMutex();
  void lock();
  void unlock() { mutex_.unlock(); }

 private:
  std::mutex mutex_;
  std::atomic<int> forks_;
};

/// Calls `body(thread, wait_for_all)` on up to `threads` threads. One means no pool at all.
template <class Body>
void in_parallel(int threads, Body body) {
  if (threads <= 1) {
    body(0, [] {});
    return;
  }
#pragma omp parallel num_threads(threads)
  body(omp_get_thread_num(), [] {
#pragma omp barrier
  });
}

/// Hands out the numbers below `count`, each once, to however many threads really came.
class alignas(64) Tickets {
 public:
  explicit Tickets(int64_t count) : count_(count) {}

  std::optional<int64_t> take() {
    const int64_t ticket = next_.fetch_add(1, std::memory_order_relaxed);
    return ticket < count_ ? std::optional(ticket) : std::nullopt;
  }

  int64_t left() const {
    return std::max<int64_t>(count_ - next_.load(std::memory_order_relaxed), 0);
  }

  template <class Visit>
  void take_each(Visit visit) {
    while (const std::optional<int64_t> ticket = take()) visit(*ticket);
  }

 private:
  std::atomic<int64_t> next_ = 0;
  int64_t count_;
};

}  // namespace trunkline::cpu
