// mbarrier.
#pragma once

#include <string>

#include "cuda/ptx/barrier.cuh"
#include "device/thread_set.h"

namespace trunkline::cuda_model {

class MBarrier {
 public:
  /// The state behind a barrier's word. Faults if that was never initialised, or overwritten.
  static MBarrier& of(const ptx::Barrier& barrier);

  MBarrier(ptrdiff_t shared_offset, uint32_t arrivals);

  /// Adds to what the current phase still needs, and completes the phase if that is then nothing.
  void owe(int64_t arrivals, int64_t bytes);

  void wait(uint32_t parity);
  const ThreadSet& waiters() const { return waiters_; }

 private:
  std::string describe() const;

  ptrdiff_t shared_offset_;
  int64_t arrivals_per_phase_;
  int64_t pending_arrivals_;
  int64_t pending_bytes_ = 0;  // negative while copies are ahead of the thread that expects them
  uint64_t phase_ = 0;
  ThreadSet waiters_;
};

}  // namespace trunkline::cuda_model
