#pragma once

#include <cstdint>

namespace trunkline::test {

/// Calls of operator new so far, on all threads.
std::int64_t allocations();

/// What they have asked for, freed or not.
std::int64_t allocated_bytes();

}  // namespace trunkline::test
