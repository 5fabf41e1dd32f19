// What the arguments of a call say, read by their documentation alone.
#pragma once

#include <optional>

#include "support/scenario.h"

namespace trunkline::test {

/// The arguments that the forward and the backward pass have in common.
struct Arguments {
  Inputs inputs;
  Batch batch;
  PlanOptions plan;
  RunOptions run;
};

/// Whether it has too many elements to visit, which takes a stride of 0.
bool is_vast(const View& view);

/// A contiguous copy. Leading axes are merged or added to give it `rank`.
Array copy_of(const View& view, int rank);

/// Repeats or drops elements along each axis. An empty array gives ones.
Array resized(const Array& array, DType dtype, const Shape& shape, Layout layout);

/// For a call that the library accepted: `like` with all that `Reference` reads of it replaced.
/// Absent if an array is vast. Throws a `Finding` if the batch is invalid.
std::optional<Scenario> read_scenario(const Arguments& call, Scenario like);

}  // namespace trunkline::test
