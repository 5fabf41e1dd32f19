// Device memory, which is host memory.
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <set>

#include "cuda_model/control.h"
#include "device/fault.h"
#include "runtime/runtime.h"

namespace trunkline::cuda_model {
namespace {

constexpr size_t kAlignment = 256;

std::mutex mutex;
// Never destroyed, since static objects may free device memory as the program exits.
std::set<void*>& allocations = *new std::set<void*>;

cudaError_t allocate(void** pointer, size_t bytes) {
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  cudaDeviceProp device;
  if (const cudaError_t error = cudaGetDeviceProperties(&device, 0)) return error;
  if (bytes > device.totalGlobalMem || posix_memalign(pointer, kAlignment, bytes) != 0) {
    return fail(cudaErrorMemoryAllocation, text("out of memory for ", bytes, " bytes"));
  }
  std::memset(*pointer, kPoison, bytes);
  const std::lock_guard lock(mutex);
  allocations.insert(*pointer);
  return cudaSuccess;
}

cudaError_t release(void* pointer) {
  const std::lock_guard lock(mutex);
  if (pointer != nullptr && allocations.erase(pointer) == 0) {
    return fail(cudaErrorInvalidValue, text("freeing ", pointer, ", which is not allocated"));
  }
  std::free(pointer);
  return cudaSuccess;
}

}  // namespace

int live_allocations() {
  const std::lock_guard lock(mutex);
  return static_cast<int>(allocations.size());
}

}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  if (const cudaError_t error = check_no_capture(__func__)) return error;
  return allocate(pointer, bytes);
}

cudaError_t cudaFree(void* pointer) {
  if (const cudaError_t error = check_no_capture(__func__)) return error;
  return release(pointer);
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  if (const cudaError_t error = check_no_capture(__func__)) return error;
  const auto [type, device] = properties->location;
  if (properties->allocType != cudaMemAllocationTypePinned || type != cudaMemLocationTypeDevice ||
      device < 0 || device >= machine().devices) {
    return fail(cudaErrorInvalidValue, "a pool needs pinned memory on one of the devices");
  }
  *pool = new_handle<cudaMemPool_t>();
  return cudaSuccess;
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  if (const cudaError_t error = check_stream_ordered(__func__, stream)) return error;
  if (pool == nullptr) return fail(cudaErrorInvalidValue, "the pool is null");
  return allocate(pointer, bytes);
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  if (const cudaError_t error = check_stream_ordered(__func__, stream)) return error;
  return release(pointer);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t) {
  if (bytes != 0) std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) {
  if (bytes != 0) std::memset(to, value, bytes);
  return cudaSuccess;
}
