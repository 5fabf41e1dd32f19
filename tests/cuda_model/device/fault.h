// How the model stops a kernel that has broken a rule.
#pragma once

#include <sstream>
#include <string>

namespace trunkline::cuda_model {

/// Fills whatever must not be read. It is NaN in every floating format, and -1 as an integer.
constexpr int kPoison = 0xFF;

struct Fault {
  std::string message;
};

template <class... Parts>
std::string text(Parts... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(Parts... parts) {
  throw Fault{text(parts...)};
}

}  // namespace trunkline::cuda_model
