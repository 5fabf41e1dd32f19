// What a device must do to run plans.
#pragma once

#include <memory>
#include <string>

#include "core/work.h"
#include "plan/cost_model.h"

namespace trunkline::plan {

/// One plan's presence on a device: its kernel, its copy of the work, and its workspace.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual std::string kernel() const = 0;
  virtual CostModel cost_model() const = 0;

  /// Throws if the work may no longer be replaced.
  virtual void check_replaceable(Stream stream) const = 0;

  /// Takes work whose arrays are on the host and stay valid until the next `load` has returned.
  /// If it throws, the old work stays.
  virtual void load(const Work& work, Stream stream) = 0;

  virtual void run(const Problem& problem, Stream stream) = 0;
};

}  // namespace trunkline::plan
