#pragma once

#include <cstdint>

namespace trunkline::test {

/// Calls of operator new so far, on all threads.
std::int64_t allocations();

/// What they have asked for, freed or not.
std::int64_t allocated_bytes();

/// What they have been given and not yet freed.
std::int64_t held_bytes();

}  // namespace trunkline::test
