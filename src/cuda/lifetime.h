// How long a plan, and so its memory on a GPU, is to last.
#pragma once

#include <cstdint>

namespace trunkline::cuda {

enum class Lifetime : std::uint8_t {
  /// On one stream. In a graph, it is the graph's own memory, which other calls there can reuse.
  one_call,
  many_calls,
};

}  // namespace trunkline::cuda
