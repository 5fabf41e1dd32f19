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

std::optional<bool> read_choice(const char* name, nb::handle value) {
  if (value.is_none()) return std::nullopt;
  return read_flag(name, value);
}

std::int64_t read_tokens(const char* name, nb::handle value) {
  return read<std::int64_t>(name, value, "a number of tokens, or 0 for none");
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

/// `values` are the probability and the key: a tuple (seed, offset), or an array.
Dropout read_dropout(const nb::tuple& values, Loans& loans) {
  const auto probability = read<double>("dropout", values[0], "a probability, or 0 for none");
  const nb::handle key = values[1];
  if (!nb::isinstance<nb::tuple>(key)) return {probability, View(loans.borrow("dropout_key", key))};
  const char* expected =
      "two integers (seed, offset) from 0 to 2^64 - 1, or an int64 array of them";
  const auto numbers = read<std::vector<std::uint64_t>>("dropout_key", key, expected);
  if (numbers.size() != 2) refuse<std::invalid_argument>("dropout_key", key, expected);
  return {probability, Dropout::Key{numbers[0], numbers[1]}};
}

}  // namespace

bool read_flag(const char* name, nb::handle value) {
  // None would be false, though some flags default to true.
  if (value.is_none()) refuse<TypeError>(name, value, "True or False");
  return static_cast<bool>(nb::bool_(value));
}

int read_integer(const char* name, nb::handle value) {
  return read<int>(name, value, "a small integer");
}

std::string read_name(const char* name, nb::handle value, const char* expected) {
  return read_optional<std::string>(name, value, expected).value_or("");
}

Scale read_scale(const char* name, nb::handle value, Loans& loans) {
  if (value.is_none()) return 1.0;
  if (nb::isinstance<nb::float_>(value)) return nb::cast<double>(value);
  return View(loans.borrow(name, value));
}

RunOptions read_run_options(const nb::tuple& values, Loans& loans) {
  return {
      .scale = read_optional<double>("scale", values[0], "a number, or None for 1 / sqrt(qk_dim)"),
      .softcap = read<double>("softcap", values[1], "a number, or 0 for no cap"),
      .alibi_slopes = loans.borrow_optional("alibi_slopes", values[2]),
      .sink_logits = loans.borrow_optional("sink_logits", values[3]),
      .tree_mask = loans.borrow_optional("tree_mask", values[4]),
      .q_scale = read_scale("q_scale", values[5], loans),
      .k_scale = read_scale("k_scale", values[6], loans),
      .v_scale = read_scale("v_scale", values[7], loans),
      .dropout =
          values.size() > 8 ? read_dropout(nb::borrow<nb::tuple>(values[8]), loans) : Dropout{}};
}

BorrowedPlanOptions::BorrowedPlanOptions(const nb::tuple& values)
    : options{.share = read_flag("share", values[4]),
              .causal = read_flag("causal", values[0]),
              .window = read_window(values[1]),
              .num_splits = read_integer("num_splits", values[5]),
              .batch_invariant = read_flag("batch_invariant", values[7]),
              .sm_margin = read_integer("sm_margin", values[8]),
              .capacity = read_capacity(values[9]),
              .sink_tokens = read_tokens("sink_tokens", values[2]),
              .attention_chunk = read_tokens("attention_chunk", values[3]),
              .pack_gqa = read_choice("pack_gqa", values[6])} {
  if (const nb::object array = values[10]; !array.is_none()) {
    options.workspace = workspace.emplace("workspace", array).buffer();
  }
}

}  // namespace trunkline::python
