// What the test files have in common.
#pragma once

#include <gtest/gtest.h>

#include <stdexcept>
#include <string>

#include "support/backend.h"
#include "support/reference.h"
#include "support/training.h"

namespace trunkline::test {

/// Runs a test once for each back end.
class OnBackend : public testing::TestWithParam<Backend> {
 protected:
  void SetUp() override { GetParam().select(); }
  static Device device() { return GetParam().device; }
};

std::vector<Backend> gpu_backends();

/// Of the modelled GPUs, only one with each kernel.
std::vector<Backend> fewer_backends();

// GoogleTest names a test by printing its parameter.
void PrintTo(const Backend& backend, std::ostream* out);
void PrintTo(const Case& spec, std::ostream* out);

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name
#define ON_EVERY_BACKEND(Suite)                                    \
  using Suite = OnBackend;                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(backends()), \
                           testing::PrintToStringParamName())

#define ON_EVERY_KERNEL(Suite)                                           \
  using Suite = OnBackend;                                               \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(fewer_backends()), \
                           testing::PrintToStringParamName())

#define ON_EVERY_GPU(Suite)                                            \
  using Suite = OnBackend;                                             \
  GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Suite);                \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(gpu_backends()), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

/// `kernel` matters only to an FP8 q.
testing::AssertionResult matches_reference(const Scenario& scenario, const Result& result,
                                           std::string_view kernel = "");

testing::AssertionResult matches_reference(const Training& training, const Derived& derived,
                                           Device device);

/// The plans that a thread keeps end with it, so none outlives the modelled GPU that it is for.
void in_new_thread(const Calls& calls);

/// The message of the std::invalid_argument that `call` throws; empty if it throws none.
std::string complaint(const Calls& call);

/// Whether `call` throws std::invalid_argument with `argument` as a word of its message.
testing::AssertionResult rejects(const std::string& argument, const Calls& call);

}  // namespace trunkline::test
