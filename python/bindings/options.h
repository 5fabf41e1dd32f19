// Python values as options. Where nanobind would print a whole signature, these name the one value
// that is of the wrong type; the C++ API checks the range.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string>

#include "array.h"
#include "trunkline/trunkline.h"

namespace trunkline::python {

bool read_flag(const char* name, nb::handle value);

int read_integer(const char* name, nb::handle value);

/// None gives the empty string, which stands for the default.
std::string read_name(const char* name, nb::handle value, const char* expected);

/// None is 1.
Scale read_scale(const char* name, nb::handle value, Loans& loans);

/// `values` are in the order of the fields of `RunOptions`. The dropout may be left out.
RunOptions read_run_options(const nb::tuple& values, Loans& loans);

struct BorrowedPlanOptions {
  /// `values` are the `choices` of trunkline/_arguments.py, then the capacity and the workspace.
  explicit BorrowedPlanOptions(const nb::tuple& values);

  PlanOptions options;
  std::optional<BorrowedBuffer> workspace;  ///< keeps `options.workspace` alive
};

}  // namespace trunkline::python
