// Errors for bad arguments. A message names the argument, its value and the remedy.
#pragma once

#include <ostream>
#include <sstream>
#include <stdexcept>

#include "trunkline/view.h"

namespace trunkline {

inline std::ostream& operator<<(std::ostream& out, DType dtype) {
  constexpr std::array kNames{"float32", "float16",     "bfloat16", "int32",
                              "int64",   "float8_e4m3", "bool"};
  const auto index = static_cast<size_t>(dtype);
  return out << (index < kNames.size() ? kNames[index] : "an unknown dtype");
}

inline std::ostream& operator<<(std::ostream& out, Device device) {
  return device.is_cpu() ? out << "cpu" : out << "cuda:" << device.index;
}

template <class Error = std::invalid_argument, class... Pieces>
[[noreturn]] __attribute__((cold, noinline)) void fail(const Pieces&... pieces) {
  std::ostringstream message;
  (message << ... << pieces);
  throw Error(message.str());
}

/// The message is put together only on failure.
template <class Error = std::invalid_argument, class... Pieces>
void require(bool condition, const Pieces&... pieces) {
  if (!condition) fail<Error>(pieces...);
}

}  // namespace trunkline
