// The inputs on which every back end must match the reference.
#pragma once

#include <vector>

#include "support/case.h"

namespace trunkline::test {

/// A name is "<group>_<what it tests>", so that a filter can pick a group.
std::vector<Case> named_cases();

/// The group "latent" of those.
std::vector<Case> latent_cases();

/// A forest of random depth, order, heads, dims, precision, layout, mask and options.
Case random_case(unsigned seed);

/// `like` with a random batch that fits its `padded_to`: any lengths, sharing and padding, and any
/// query counts if it has query offsets.
Case random_step(Case like, unsigned seed);

}  // namespace trunkline::test
