#pragma once

#include <nanobind/nanobind.h>

namespace trunkline::python {

void bind_paged_cache(nanobind::module_& module);

}  // namespace trunkline::python
