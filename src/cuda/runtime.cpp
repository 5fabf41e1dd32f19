#include "cuda/runtime.h"

#include <map>
#include <mutex>

#include "core/require.h"
#include "cuda/backend.h"

namespace trunkline::cuda {
namespace {

constexpr int kHopper = 90;

/// Our own pool, since the default one gives its memory back at every synchronisation.
struct Pool {
  cudaMemPool_t memory = nullptr;
  cudaStream_t cleanup = nullptr;
};

const Pool& pool_of(int device) {
  static std::mutex mutex;
  // Never destroyed: a plan in a static variable may outlive it otherwise.
  static auto& pools = *new std::map<int, Pool>;
  const std::scoped_lock lock(mutex);
  Pool& pool = pools[device];
  if (pool.memory == nullptr) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    check(cudaStreamCreateWithFlags(&pool.cleanup, cudaStreamNonBlocking), "creating a stream");
    check(cudaMemPoolCreate(&pool.memory, &properties), "creating a memory pool");
    uint64_t kept_bytes = uint64_t{256} << 20;
    check(cudaMemPoolSetAttribute(pool.memory, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
          "creating a memory pool");
  }
  return pool;
}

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

StreamMemory::StreamMemory(int device) : device_(device) {}

StreamMemory::~StreamMemory() {
  if (last_use_ == nullptr) return;
  try {
    const OutsideCapture outside;
    const OnDevice current(device_);
    if (in_a_graph_) cudaDeviceSynchronize();  // replays record no event
    cudaStream_t cleanup = pool_of(device_).cleanup;
    cudaStreamWaitEvent(cleanup, last_use_, 0);
    if (memory_ != nullptr) cudaFreeAsync(memory_, cleanup);
    cudaEventDestroy(last_use_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The runtime has shut down, and has taken the memory with it.
  }
}

void StreamMemory::acquire(cudaStream_t stream) {
  if (last_use_ == nullptr) {
    check(cudaEventCreateWithFlags(&last_use_, cudaEventDisableTiming), "creating an event");
  } else if (is_capturing(stream)) {
    const OutsideCapture outside;
    if (!in_a_graph_) check(cudaEventSynchronize(last_use_), "waiting for the plan");
    in_a_graph_ = true;
  } else {
    check(cudaStreamWaitEvent(stream, last_use_, 0), "waiting for the plan");
  }
}

void StreamMemory::release(cudaStream_t stream) {
  if (!is_capturing(stream)) check(cudaEventRecord(last_use_, stream), "recording an event");
}

void StreamMemory::reserve(size_t bytes, cudaStream_t stream) {
  if (bytes <= bytes_) return;
  const size_t roomy = bytes + bytes / 8;  // sequences grow a little with each step
  void* larger = nullptr;
  check(cudaMallocFromPoolAsync(&larger, roomy, pool_of(device_).memory, stream),
        "allocating a plan's workspace");
  if (memory_ != nullptr) cudaFreeAsync(memory_, stream);
  memory_ = larger;
  bytes_ = roomy;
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
