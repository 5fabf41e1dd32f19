// Arrays come in groups, as tuples, which mirror the structs of the C++ API.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "array.h"
#include "trunkline/trunkline.h"

namespace trunkline::python {

/// (cos, sin, interleaved, positions), of which all arrays may be None.
std::optional<Rotary> read_rotary(const nb::tuple& values, Loans& loans);

struct NewTokens {
  View k;
  View v;
  AppendOptions options;
};

/// `arrays` begin with k and v, and `scales` are theirs.
NewTokens read_new_tokens(const nb::tuple& arrays, const nb::tuple& scales, const nb::tuple& rotary,
                          Loans& loans);

/// (q, k_cache, v_cache, q_rope, k_rope_cache, appended). The last is None, or (k, v, k_rope,
/// rotary, rotated_q).
Inputs read_inputs(const nb::tuple& arrays, Loans& loans);

/// In the order of the fields of `Batch`.
Batch read_batch(const nb::tuple& arrays, Loans& loans);

/// (out, lse)
Outputs read_outputs(const nb::tuple& arrays, Loans& loans);

}  // namespace trunkline::python
