#include "cuda/dispatch.h"

#include <array>
#include <atomic>
#include <cstdlib>
#include <map>
#include <mutex>

#include "core/require.h"
#include "cuda/backend.h"

namespace trunkline::cuda {
namespace {

constexpr int kOldest = 80;
constexpr int kHopper = 90;

/// Ascending. The build has machine code for each, and PTX for the last.
constexpr std::array kArchitectures{TL_CUDA_ARCHITECTURES};

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about the GPU");
  return value;
}

int capability_of(int device) {
  return 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
         attribute(cudaDevAttrComputeCapabilityMinor, device);
}

/// The architecture whose code the driver will choose, or 0 if there is none.
int architecture_for(int capability) {
  int chosen = 0;
  for (const int architecture : kArchitectures) {
    const bool fits = architecture / 10 == capability / 10 || architecture == kArchitectures.back();
    if (fits && architecture <= capability) chosen = architecture;
  }
  return chosen;
}

/// The driver takes up to a millisecond to tell it, so it is asked once.
int memory_clock_khz(int device) {
  static std::mutex mutex;
  static auto& known = *new std::map<int, int>;  // for plans that are made during the exit
  const std::scoped_lock lock(mutex);
  if (!known.contains(device)) known.emplace(device, attribute(cudaDevAttrMemoryClockRate, device));
  return known[device];
}

double peak_bytes_per_ns(int device) {
  constexpr double kSlowest = 100;  // a GPU that shares the host's memory may report 0
  const double bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8.0;
  return greater(2e-6 * memory_clock_khz(device) * bus_bytes, kSlowest);
}

enum class Choice : std::uint8_t { unread, best, sm80 };

std::atomic<Choice> chosen = Choice::unread;

Choice parse(std::string_view name, const char* source) {
  require(name.empty() || name == "sm80" || name == "sm90", source, " is '", name,
          "'. Choose sm80, which every supported GPU runs, or sm90, which Hopper runs by default.");
  return name == "sm80" ? Choice::sm80 : Choice::best;
}

const AttendKernel& kernel_for_capability(int capability) {
  if (chosen == Choice::unread) choose_kernel("");
  return capability == kHopper && chosen == Choice::best ? sm90::kKernel : sm80::kKernel;
}

}  // namespace

bool is_built() { return true; }

void choose_kernel(std::string_view name) {
  const char* forced = std::getenv("TRUNKLINE_GPU_KERNEL");  // NOLINT(concurrency-mt-unsafe)
  chosen = name.empty() && forced != nullptr ? parse(forced, "TRUNKLINE_GPU_KERNEL")
                                             : parse(name, "kernel");
}

std::vector<GpuInfo> gpus() {
  int count = 0;
  if (cudaGetDeviceCount(&count) != cudaSuccess) {
    cudaGetLastError();
    return {};
  }
  std::vector<GpuInfo> found;
  for (int device = 0; device < count; ++device) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device), "asking about the GPU");
    const int capability = 10 * properties.major + properties.minor;
    const bool supported = architecture_for(capability) != 0;
    found.push_back({.name = properties.name,
                     .compute_capability = capability,
                     .sms = properties.multiProcessorCount,
                     .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
                     .supported = supported,
                     .kernel = supported ? kernel_for_capability(capability).name : ""});
  }
  return found;
}

void require_supported(int device) {
  const int capability = capability_of(device);
  if (architecture_for(capability) != 0) return;
  const auto refuse = [&](const auto&... why) {
    fail("the arrays are on ", Device::cuda(device), ", which has compute capability ",
         capability / 10, ".", capability % 10, ", but ", why...);
  };
  if (capability < kOldest)
    refuse("trunkline needs Ampere (8.0) or later. Use such a GPU, or the CPU.");
  refuse("this build has no code for it. Install trunkline again on this machine, or add ",
         capability, " to TRUNKLINE_CUDA_ARCHITECTURES.");
}

const AttendKernel& kernel_for(int device) {
  require_supported(device);
  return kernel_for_capability(capability_of(device));
}

Hardware hardware_of(int device, int sm_margin) {
  require_supported(device);
  const int capability = capability_of(device);
  const int sms = attribute(cudaDevAttrMultiProcessorCount, device);
  require(sm_margin < sms, "sm_margin is ", sm_margin, ", but ", Device::cuda(device), " has only ",
          sms, " SMs. Give 0 to ", sms - 1, ".");
  return {.capability = capability,
          .sms = sms - sm_margin,
          .shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
          .cache_bytes = attribute(cudaDevAttrL2CacheSize, device),
          .peak_bytes_per_ns = peak_bytes_per_ns(device),
          // A kernel that has started early waits on the SMs that the margin is to leave free.
          .starts_early = architecture_for(capability) >= kHopper && sm_margin == 0};
}

}  // namespace trunkline::cuda
