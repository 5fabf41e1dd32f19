// One way to run the library. Each test program links its own list.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "support/case.h"

namespace trunkline::test {

struct Backend {
  std::string name;
  Device device;
  std::function<void()> select;  ///< makes new plans and runs use it
  bool modelled = false;

  bool is_real_gpu() const { return !device.is_cpu() && !modelled; }
  bool supports(Precision precision) const {
    return device.is_cpu() || precision.q != DType::float32;
  }
};

std::vector<Backend> backends();

}  // namespace trunkline::test
