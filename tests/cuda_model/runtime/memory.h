// Device memory, which is host memory.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "runtime/runtime.h"

namespace trunkline::cuda_model {

class Allocation;

/// The allocations that a task points into, noted when it is issued and checked when it runs.
class Uses {
 public:
  /// Refuses a pointer into the memory of another device. Other addresses are taken on trust.
  Uses(std::span<const void* const> pointers, int device);

  /// Refuses to go on if any of them has been freed.
  void require_mapped() const;

 private:
  std::vector<std::weak_ptr<const Allocation>> allocations_;
};

}  // namespace trunkline::cuda_model
