// The structs that calls return: PlanStats, Info and GpuInfo.
#pragma once

#include <nanobind/nanobind.h>

namespace trunkline::python {

void bind_records(nanobind::module_& module);

}  // namespace trunkline::python
