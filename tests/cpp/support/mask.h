// Which keys a query sees, by the definition.
#pragma once

#include <vector>

#include "support/requests.h"
#include "trunkline/trunkline.h"

namespace trunkline::test {

/// Positions [begin, end).
struct Range {
  int begin = 0;
  int end = 0;
};

/// Without the sink tokens before it.
Range visible(const Request& request, int query, const PlanOptions& mask);

/// The sink tokens before `range`, then its own positions.
std::vector<int> with_sinks(Range range, const PlanOptions& mask);

/// The positions that any query of the request sees.
std::vector<int> live(const Request& request, const PlanOptions& mask);

}  // namespace trunkline::test
