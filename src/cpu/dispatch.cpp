#include "cpu/dispatch.h"

#include <atomic>
#include <cstdlib>

#include "core/require.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(TL_HAS_NEONFP16)
#include <sys/auxv.h>
#endif

namespace trunkline::cpu {

// clang-format off
namespace baseline { extern const Kernels kKernels; }
namespace avx2 { extern const Kernels kKernels; }
namespace avx512 { extern const Kernels kKernels; }
namespace avx512bf16 { extern const Kernels kKernels; }
namespace neon { extern const Kernels kKernels; }
namespace neonfp16 { extern const Kernels kKernels; }
// clang-format on

namespace {

#if defined(__x86_64__)

// Older compilers' __builtin_cpu_supports does not know it.
bool has_f16c() {
  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

std::vector<Isa> detect() {
  __builtin_cpu_init();
  const bool has_avx2 =
      __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c();
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") &&
                          __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  std::vector<Isa> isas;
  if (has_avx512 && __builtin_cpu_supports("avx512bf16")) {
    isas.push_back({"avx512bf16", &avx512bf16::kKernels});
  }
  if (has_avx512) isas.push_back({"avx512", &avx512::kKernels});
  if (has_avx2) isas.push_back({"avx2", &avx2::kKernels});
  isas.push_back({"baseline", &baseline::kKernels});
  return isas;
}

#elif defined(__aarch64__)

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#ifdef TL_HAS_NEONFP16
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDHP) != 0) isas.push_back({"neonfp16", &neonfp16::kKernels});
#endif
  isas.push_back({"neon", &neon::kKernels});
  return isas;
}

#else

std::vector<Isa> detect() { return {{"baseline", &baseline::kKernels}}; }

#endif

const std::vector<Isa>& available() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

const Isa& find(std::string_view name, const char* source) {
  std::string names;
  for (const Isa& isa : available()) {
    if (isa.name == name) return isa;
    names.append(names.empty() ? "" : ", ").append(isa.name);
  }
  fail(source, " is '", name, "', which this CPU and build cannot run. Choose one of: ", names,
       ".");
}

const Isa& default_isa() {
  const char* forced = std::getenv("TRUNKLINE_ISA");  // NOLINT(concurrency-mt-unsafe)
  return forced == nullptr || *forced == '\0' ? available().front() : find(forced, "TRUNKLINE_ISA");
}

std::atomic<const Isa*> chosen = nullptr;

}  // namespace

std::vector<std::string> isa_names() {
  std::vector<std::string> names;
  for (const Isa& isa : available()) names.emplace_back(isa.name);
  return names;
}

const Isa& current_isa() {
  if (chosen == nullptr) choose_isa("");
  return *chosen;
}

void choose_isa(std::string_view name) {
  chosen = name.empty() ? &default_isa() : &find(name, "isa");
}

}  // namespace trunkline::cpu
