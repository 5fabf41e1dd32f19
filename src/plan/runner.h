// What a device must do to make and run plans.
#pragma once

#include <string>

#include "core/append.h"
#include "plan/capacity.h"
#include "plan/host_executor.h"
#include "plan/planner.h"

namespace trunkline::plan {

/// Where a plan is to live.
struct Room {
  Extent capacity;            ///< which `Settings::limits` follow from; it holds the batch
  void* workspace = nullptr;  ///< the caller's, for `Limits::states`; null: the runner's own
};

/// A plan that the host can read, until the runner's next update.
struct Fetched {
  Planned planned;  ///< without `requests.each`, `order`, `common_ends` and `forest.first_row`
  HostExecutor memory;
};

/// One plan's presence on a device: its kernel, its arrays and its workspace.
class Runner {
 public:
  virtual ~Runner() = default;

  virtual std::string kernel() const = 0;
  virtual CostModel cost_model() const = 0;

  /// Whether `stream` records calls for a CUDA graph instead of running them.
  virtual bool is_capturing(Stream stream) const = 0;

  /// Whether a graph holds the plan's addresses, so that its room may not change.
  virtual bool is_captured() const = 0;

  /// Throws for a fault if the whole batch is on the host. If it throws, the old plan stays.
  virtual void update(const BatchArrays& batch, const Settings& settings, const Room& room,
                      Stream stream) = 0;

  /// The planned arrays, where they lie.
  virtual Work work() const = 0;

  /// `append`, if not null, comes first.
  virtual void run(const Problem& problem, const AppendProblem* append, Stream stream) = 0;

  // These wait for the device.
  virtual Fault fault(Stream stream) = 0;
  virtual Fetched fetch(Stream stream) = 0;

  /// Of the host's memory.
  virtual size_t bytes_held() const = 0;
};

}  // namespace trunkline::plan
