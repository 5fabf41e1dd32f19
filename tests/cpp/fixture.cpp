#include "fixture.h"

#include <cctype>

namespace trunkline::test {

void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }
void PrintTo(const Case& spec, std::ostream* out) { *out << spec.name; }

testing::AssertionResult matches_reference(const Scenario& scenario, const Result& result) {
  const std::string fault = Reference(scenario).first_fault(result);
  return testing::AssertionResult(fault.empty()) << fault;
}

testing::AssertionResult rejects(const std::string& argument, const std::function<void()>& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    std::string words = error.what();
    for (char& letter : words) {
      if (std::isalnum(letter) == 0 && letter != '_') letter = ' ';
    }
    const bool named = (" " + words + " ").find(" " + argument + " ") != std::string::npos;
    return testing::AssertionResult(named) << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace trunkline::test
