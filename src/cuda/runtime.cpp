#include "cuda/runtime.h"

#include "core/require.h"
#include "cuda/backend.h"

namespace trunkline::cuda {
namespace {

constexpr int kHopper = 90;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device), "asking about the GPU");
  return value;
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  const std::string reason = cudaGetErrorString(status);
  cudaGetLastError();  // so that it does not come back from an unrelated call
  fail<std::runtime_error>("CUDA failed while ", doing, ": ", reason);
}

bool is_built() { return true; }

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
    found.push_back({.name = properties.name,
                     .compute_capability = capability,
                     .sms = properties.multiProcessorCount,
                     .memory_bytes = static_cast<int64_t>(properties.totalGlobalMem),
                     .supported = capability == kHopper});
  }
  return found;
}

void require_supported(int device) {
  const int major = attribute(cudaDevAttrComputeCapabilityMajor, device);
  const int minor = attribute(cudaDevAttrComputeCapabilityMinor, device);
  require(10 * major + minor == kHopper, "the arrays are on ", Device::cuda(device),
          ", which has compute capability ", major, ".", minor,
          ", but trunkline has kernels only for Hopper (9.0). Use such a GPU, or the CPU.");
}

Hardware hardware_of(int device) {
  const double clock_ghz = attribute(cudaDevAttrMemoryClockRate, device) * 1e-6;
  const double bus_bytes = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8.0;
  return {attribute(cudaDevAttrMultiProcessorCount, device), 2 * clock_ghz * bus_bytes};
}

OnDevice::OnDevice(int device) : device_(device) {
  check(cudaGetDevice(&before_), "looking for the GPU");
  // Even if it is current: on a new thread, this is what gives driver calls their context.
  check(cudaSetDevice(device_), "selecting the GPU");
}

OnDevice::~OnDevice() {
  if (before_ != device_) cudaSetDevice(before_);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream, &status), "asking about the stream");
  return status != cudaStreamCaptureStatusNone;
}

std::shared_ptr<void> allocate(int device, size_t bytes) {
  const OnDevice current(device);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), "allocating memory");
  return {memory, [](void* pointer) { cudaFree(pointer); }};
}

void copy(int device, void* to, const void* from, size_t bytes, Stream stream) {
  const OnDevice current(device);
  auto* on = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on), "copying");
  check(cudaStreamSynchronize(on), "copying");
}

}  // namespace trunkline::cuda
