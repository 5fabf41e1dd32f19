// Instrumented kernels are slow to compile, so these programs have only the portable ones.
#include "cpu/kernels.h"
#include "trunkline/runtime.h"

namespace trunkline::cpu {

// clang-format off
namespace avx2 { extern const Kernels kKernels{}; }
namespace avx512 { extern const Kernels kKernels{}; }
namespace avx512bf16 { extern const Kernels kKernels{}; }
// clang-format on

[[maybe_unused]] const bool kIsChosen = (set_isa(info().isas.back()), true);

}  // namespace trunkline::cpu
