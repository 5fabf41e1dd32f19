// Errors, devices and contexts.
#include <cuda.h>

#include <atomic>
#include <map>
#include <string_view>

#include "runtime/runtime.h"

namespace trunkline::cuda_model {
namespace {

std::atomic<unsigned> devices_in_use = 0;  // a bit for each that has a context
thread_local int current_device = 0;
thread_local bool has_context = false;
thread_local cudaError_t unreported = cudaSuccess;
thread_local Refusal latest{cudaSuccess, ""};

int attribute_of(const Machine& machine, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      return machine.sms;
    case cudaDevAttrMemoryClockRate:
      return 2'619'000;  // kHz, as on an H100
    case cudaDevAttrGlobalMemoryBusWidth:
      return 40 * machine.sms;  // an H100's bits per SM, so that the planner weighs costs as there
    case cudaDevAttrL2CacheSize:
      return machine.sms * 384 * 1024;
    case cudaDevAttrComputeCapabilityMajor:
      return machine.major;
    case cudaDevAttrComputeCapabilityMinor:
      return machine.minor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return static_cast<int>(machine.max_shared_bytes());
  }
  return 0;
}

}  // namespace

Machine& machine() {
  static Machine in_force;
  return in_force;
}

Counts counts() {
  const std::lock_guard lock(runtime_mutex());
  return counted;
}

std::recursive_mutex& runtime_mutex() {
  static auto& mutex = *new std::recursive_mutex;  // static objects call CUDA as the program exits
  return mutex;
}

cudaError_t report(const Refusal& refusal) {
  latest = refusal;
  return unreported = refusal.error;
}

void require_device(int device) {
  if (machine().devices == 0) refuse(cudaErrorNoDevice, "the model has no device");
  if (device < 0 || device >= machine().devices) {
    refuse(cudaErrorInvalidDevice, "there is no device ", device);
  }
}

int use_current_device() {
  require_device(current_device);
  has_context = true;
  devices_in_use |= 1U << current_device;
  return current_device;
}

}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaGetLastError() { return std::exchange(unreported, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  return error == latest.error ? latest.message.c_str() : "an earlier error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = machine().devices;
  return api_call([] { require_device(0); });
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return api_call([] { require_device(0); });
}

cudaError_t cudaSetDevice(int device) {
  return api_call([&] {
    require_device(device);
    current_device = device;
    has_context = true;
    devices_in_use |= 1U << current_device;
  });
}

// A device has one context, whose handle is one more than its index.
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? reinterpret_cast<CUcontext>(intptr_t{current_device} + 1) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  has_context = context != nullptr;
  current_device = has_context ? static_cast<int>(reinterpret_cast<intptr_t>(context) - 1) : 0;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = static_cast<int>(devices_in_use >> device & 1);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {"CUDA model",    Machine::kMemoryBytes, machine().major,
                 machine().minor, machine().sms,         machine().max_shared_bytes()};
  return api_call([&] { require_device(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute_of(machine(), attribute);
  return api_call([&] { require_device(device); });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const std::map<std::string_view, void*> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(&cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(&cuCtxSetCurrent)},
      {"cuDevicePrimaryCtxGetState", reinterpret_cast<void*>(&cuDevicePrimaryCtxGetState)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(&cuTensorMapEncodeTiled)}};
  const bool found = functions.contains(symbol) && version >= 12000;
  *function = found ? functions.at(symbol) : nullptr;
  if (result != nullptr) {
    *result = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}
