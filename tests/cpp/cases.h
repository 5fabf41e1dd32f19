// The inputs on which every back end must match the reference.
#pragma once

#include <vector>

#include "support/case.h"

namespace trunkline::test {

/// A name is "<group>_<what it tests>", so that a filter can pick a group.
std::vector<Case> named_cases();

/// A forest of random depth, order, heads, dims, precision, layout, mask and splits.
Case random_case(unsigned seed);

}  // namespace trunkline::test
