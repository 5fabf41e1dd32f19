// What a plan tells its user.
#pragma once

#include <string>

#include "plan/planner.h"
#include "trunkline/trunkline.h"

namespace trunkline::plan {

/// Leaves `kernel` for the back end to name.
PlanStats count(const Planned& planned, const Settings& settings);

std::string describe(const Planned& planned, const PlanStats& stats);

}  // namespace trunkline::plan
