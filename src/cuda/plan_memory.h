// Where a plan's arrays lie on a GPU. Their places follow from its capacity alone.
#pragma once

#include <cstddef>

#include "plan/runner.h"

namespace trunkline::cuda {

struct PlanMemory {
  plan::Kept kept;
  plan::Planned* planned;
  plan::Node* nodes;   ///< a copy of the forest, for the stats
  std::byte* scratch;  ///< the planner's
  size_t scratch_bytes;
  Workspace workspace;
  size_t bytes;  ///< of all that lies from `base` on

  /// Without a `base`, only the sizes are of use.
  static PlanMemory at(std::byte* base, const plan::Room& room, const plan::Settings& settings);

  Work work() const { return {kept.tally, kept.rows, kept.items, kept.share_begin, kept.pages}; }
};

}  // namespace trunkline::cuda
