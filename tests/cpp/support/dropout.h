// Which weights dropout keeps, written without the library's code.
#pragma once

#include <array>
#include <cstdint>

#include "trunkline/trunkline.h"

namespace trunkline::test {

using Counter = std::array<std::uint32_t, 4>;

/// Philox4x32 of Salmon et al. (2011).
Counter philox(Counter counter, std::array<std::uint32_t, 2> key, int rounds);

/// One weight of a call.
struct Weight {
  int request;
  int q_head;
  int query_position;
  int key_position;
};

/// For a `dropout` whose key is not an array.
bool is_kept(const Dropout& dropout, Weight weight);

}  // namespace trunkline::test
