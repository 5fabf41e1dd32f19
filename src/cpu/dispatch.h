// Chooses the instruction set at run time.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cpu/kernels.h"

namespace trunkline::cpu {

struct Isa {
  std::string_view name;
  const Kernels* kernels;
};

/// Those that this CPU can run, best first.
std::vector<std::string> isa_names();

const Isa& current_isa();

/// Empty restores the default.
void choose_isa(std::string_view name);

}  // namespace trunkline::cpu
