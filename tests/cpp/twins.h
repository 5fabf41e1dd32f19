// A GPU's plan beside the host's. This reaches past the public API.
#pragma once

#include <memory>
#include <vector>

#include "api/checks.h"
#include "plan/runner.h"
#include "support/scenario.h"

namespace trunkline::test {

using Share = std::vector<WorkItem>;

/// One scenario, planned in both places with the same settings.
class Twins {
 public:
  Twins(const Scenario& scenario, Device device);

  /// Only after the first plan, which sizes the GPU's memory.
  void limit_states(std::int64_t states) { settings_.limits.states = states; }

  Tally expect_same_plan();

  // Of the last plan.
  const std::vector<Share>& shares() const { return shares_; }
  const std::vector<WorkItem>& items() const { return items_; }
  int tile_rows() const { return settings_.model.wide.max_rows; }

  /// Without the scenario's run options.
  Result run() const;

 private:
  plan::BatchArrays arrays(Device device) const;

  const Scenario& scenario_;
  Device device_;
  api::Purpose purpose_;
  std::unique_ptr<plan::Runner> runner_;
  plan::Settings settings_ = purpose_.settings;
  plan::Room room_;
  std::vector<Share> shares_;
  std::vector<WorkItem> items_;
};

}  // namespace trunkline::test
