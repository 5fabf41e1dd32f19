// What a plan tells its user.
#pragma once

#include <string>

#include "plan/planner.h"
#include "trunkline/trunkline.h"

namespace trunkline::plan {

/// Leaves `kernel` for the back end to name.
PlanStats count(const Planned& planned, const Settings& settings);

std::string describe(const Planned& planned, const PlanStats& stats);

/// Needs the whole of `planned`, as only the host's planner leaves it.
PlanRanges list_ranges(const Planned& planned, int32_t page_size);

}  // namespace trunkline::plan
