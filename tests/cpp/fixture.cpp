#include "fixture.h"

#include <cctype>
#include <thread>

namespace trunkline::test {

std::vector<Backend> gpu_backends() {
  std::vector<Backend> all = backends();
  std::erase_if(all, [](const Backend& backend) { return backend.device.is_cpu(); });
  return all;
}

std::vector<Backend> fewer_backends() {
  std::vector<Backend> all = backends();
  std::erase_if(all, [](const Backend& backend) {
    return backend.modelled && backend.name.find("random") == std::string::npos;
  });
  return all;
}

void PrintTo(const Backend& backend, std::ostream* out) { *out << backend.name; }
void PrintTo(const Case& spec, std::ostream* out) { *out << spec.name; }

testing::AssertionResult matches_reference(const Scenario& scenario, const Result& result,
                                           std::string_view kernel) {
  const std::string fault = Reference(scenario, kernel).first_fault(result);
  return testing::AssertionResult(fault.empty()) << fault;
}

testing::AssertionResult matches_reference(const Training& training, const Derived& derived,
                                           Device device) {
  const std::string fault = GradientReference(training, device).first_fault(derived);
  return testing::AssertionResult(fault.empty()) << fault;
}

void in_new_thread(const Calls& calls) { std::thread(calls).join(); }

std::string complaint(const Calls& call) {
  try {
    call();
  } catch (const std::invalid_argument& error) {
    return error.what();
  }
  return "";
}

testing::AssertionResult rejects(const std::string& argument, const Calls& call) {
  const std::string message = complaint(call);
  if (message.empty()) return testing::AssertionFailure() << "nothing was thrown";
  std::string words = message;
  for (char& letter : words) {
    if (std::isalnum(letter) == 0 && letter != '_') letter = ' ';
  }
  const bool named = (" " + words + " ").find(" " + argument + " ") != std::string::npos;
  return testing::AssertionResult(named) << "the message is: " << message;
}

}  // namespace trunkline::test
