#include "options.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <vector>

namespace trunkline::python {
namespace {

template <class Error>
[[noreturn]] void refuse(const char* name, nb::handle value, const char* expected) {
  throw Error(name + std::string(" is ") + nb::repr(value).c_str() + ". Give " + expected + ".");
}

template <class T>
T read(const char* name, nb::handle value, const char* expected) {
  T option{};
  if (!nb::try_cast(value, option)) refuse<TypeError>(name, value, expected);
  return option;
}

template <class T>
std::optional<T> read_optional(const char* name, nb::handle value, const char* expected) {
  if (value.is_none()) return std::nullopt;
  return read<T>(name, value, expected);
}

bool read_flag(const char* name, nb::handle value) {
  // None would be false, though some flags default to true.
  if (value.is_none()) refuse<TypeError>(name, value, "True or False");
  return static_cast<bool>(nb::bool_(value));
}

Window read_window(nb::handle value) {
  const char* expected = "two integers (left, right), with -1 for no bound";
  const auto bounds = read<std::vector<std::int64_t>>("window", value, expected);
  if (bounds.size() != 2) refuse<std::invalid_argument>("window", value, expected);
  return {bounds[0], bounds[1]};
}

std::optional<Capacity> read_capacity(nb::handle value) {
  if (value.is_none()) return std::nullopt;
  const char* expected = "integers (requests, query tokens) or (requests, query tokens, max_pages)";
  const auto limits = read<std::vector<std::int64_t>>("capacity", value, expected);
  if (limits.size() == 2) return Capacity{limits[0], limits[1]};
  if (limits.size() == 3) return Capacity{limits[0], limits[1], limits[2]};
  refuse<std::invalid_argument>("capacity", value, expected);
}

}  // namespace

int read_integer(const char* name, nb::handle value) {
  return read<int>(name, value, "a small integer");
}

std::string read_name(const char* name, nb::handle value, const char* expected) {
  return read_optional<std::string>(name, value, expected).value_or("");
}

RunOptions read_run_options(const nb::tuple& values) {
  return {.scale =
              read_optional<double>("scale", values[0], "a number, or None for 1 / sqrt(qk_dim)")};
}

BorrowedPlanOptions::BorrowedPlanOptions(const nb::tuple& values)
    : options{.share = read_flag("share", values[0]),
              .causal = read_flag("causal", values[1]),
              .window = read_window(values[2]),
              .num_splits = read_integer("num_splits", values[3]),
              .batch_invariant = read_flag("batch_invariant", values[4]),
              .sm_margin = read_integer("sm_margin", values[5]),
              .capacity = read_capacity(values[6])} {
  if (const nb::object array = values[7]; !array.is_none()) {
    options.workspace = workspace.emplace("workspace", array).buffer();
  }
}

}  // namespace trunkline::python
