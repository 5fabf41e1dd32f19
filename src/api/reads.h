// The arrays that a call only reads, which nothing that it writes may overlap.
#pragma once

#include <array>
#include <optional>

#include "api/argument.h"

namespace trunkline::api {

class Reads {
 public:
  const Argument& add(const Argument& argument) { return each_.at(count_++).emplace(argument); }

  void require_apart_from(const Argument& written) const {
    for (size_t i = 0; i < count_; ++i) written.require_apart_from(*each_[i]);
  }

 private:
  std::array<std::optional<Argument>, 24> each_;  // more than any call has
  size_t count_ = 0;
};

}  // namespace trunkline::api
