// setmaxnreg: warps trade registers within what their block was launched with.
#pragma once

#include <vector>

#include "device/thread_set.h"

namespace trunkline::cuda_model {

class RegisterPool {
 public:
  /// Assumes the most that a launch can give, as `__launch_bounds__(threads, 1)` does.
  explicit RegisterPool(int warps);

  // For the running thread's warp. Counts are per thread.
  void shrink(int registers);
  void grow(int registers);

  void check_warpgroups_agree() const;

 private:
  int& held_by_running_warp();

  std::vector<int> held_;  // per warp
  int spare_ = 0;
  ThreadSet waiters_;
};

}  // namespace trunkline::cuda_model
