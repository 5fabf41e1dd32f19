// cp.async.
#pragma once

#include <cstddef>
#include <deque>

#include "device/thread_set.h"

namespace trunkline::cuda_model {

/// One thread's copies. A thread can only wait for all its earlier ones, so they land in order.
class CopyQueue {
 public:
  struct Copy {
    std::byte* to;
    const void* from;  ///< Null for zeros.
    int thread;
    uint32_t bytes;
  };

  void push(const Copy& copy) { in_flight_.push_back(copy); }
  size_t issued() const { return landed_ + in_flight_.size(); }
  bool idle() const { return in_flight_.empty(); }

  /// Lands whatever is still in flight of the first `count` copies ever issued.
  void land_first(size_t count);

  ThreadSet waiter;

 private:
  std::deque<Copy> in_flight_;
  size_t landed_ = 0;
};

}  // namespace trunkline::cuda_model
