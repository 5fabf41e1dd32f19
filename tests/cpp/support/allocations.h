#pragma once

#include <cstdint>

namespace trunkline::test {

/// Calls of operator new so far, on all threads.
std::int64_t allocations();

}  // namespace trunkline::test
