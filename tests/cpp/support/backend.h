// One way to run the library. Each test program links its own list.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "support/case.h"
#include "support/queue.h"

namespace trunkline::test {

struct Backend {
  std::string name;
  Device device;
  std::string kernel;            ///< as `PlanStats` names it
  std::function<void()> select;  ///< makes new plans and runs use it
  /// Gives it that many threads or SMs until the next `select`. A real GPU stays as it is.
  std::function<void(int workers)> resize = [](int /*workers*/) {};
  std::function<std::unique_ptr<Queue>()> new_queue = [] { return std::make_unique<Queue>(); };
  bool modelled = false;
  bool is_slow = false;  ///< so it and its neighbour in the list take a case's precisions in turns

  bool is_real_gpu() const { return !device.is_cpu() && !modelled; }
  bool supports(Precision precision) const {
    return device.is_cpu() || precision.q != DType::float32;
  }

  /// A GPU takes FP8 only in aligned runs of 16.
  bool supports(const Case& spec) const {
    const Precision precision = spec.precision.value_or(kBf16);
    if (device.is_cpu() || precision.cache != kE4m3) return supports(precision);
    for (const auto layout : {std::optional(spec.layout), spec.v_layout, spec.rope_layout}) {
      if (layout == Layout::shifted || layout == Layout::odd_strides) return false;
    }
    return supports(precision) && spec.dims.qk % 16 == 0 && spec.dims.v % 16 == 0;
  }
};

std::vector<Backend> backends();

}  // namespace trunkline::test
