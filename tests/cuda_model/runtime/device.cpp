// Errors and devices.
#include <cuda.h>

#include <map>
#include <string_view>

#include "cuda_model/control.h"
#include "device/fault.h"
#include "runtime/runtime.h"

namespace trunkline::cuda_model {
namespace {

thread_local int current_device = 0;
thread_local bool has_context = false;
thread_local cudaError_t unreported = cudaSuccess;
thread_local cudaError_t latest = cudaSuccess;
thread_local std::string latest_message;

cudaError_t check_device(int device) {
  if (machine().devices == 0) return fail(cudaErrorNoDevice, "the model has no device");
  if (device >= 0 && device < machine().devices) return cudaSuccess;
  return fail(cudaErrorInvalidDevice, text("there is no device ", device));
}

size_t shared_kilobytes(const Machine& machine) {
  if (machine.major == 9 || machine.major == 10) return 227;
  return machine.major == 8 && machine.minor == 0 ? 163 : 99;
}

int attribute_of(const Machine& machine, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMultiProcessorCount:
      return machine.sms;
    case cudaDevAttrMemoryClockRate:
      return 2'619'000;  // kHz, as on an H100
    case cudaDevAttrGlobalMemoryBusWidth:
      return 40 * machine.sms;  // an H100's bits per SM, so that the planner weighs costs as there
    case cudaDevAttrComputeCapabilityMajor:
      return machine.major;
    case cudaDevAttrComputeCapabilityMinor:
      return machine.minor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return static_cast<int>(shared_kilobytes(machine) << 10);
  }
  return 0;
}

}  // namespace

Machine& machine() {
  static Machine in_force;
  return in_force;
}

cudaError_t fail(cudaError_t error, std::string message) {
  latest_message = std::move(message);
  return unreported = latest = error;
}

}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaGetLastError() { return std::exchange(unreported, cudaSuccess); }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaSuccess) return "no error";
  return error == latest ? latest_message.c_str() : "an earlier error";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = machine().devices;
  return check_device(0);
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return check_device(0);
}

cudaError_t cudaSetDevice(int device) {
  if (const cudaError_t error = check_device(device)) return error;
  current_device = device;
  has_context = true;
  return cudaSuccess;
}

// A device has one context, whose handle is one more than its index.
CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context ? reinterpret_cast<CUcontext>(intptr_t{current_device} + 1) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  has_context = context != nullptr;
  if (has_context) current_device = static_cast<int>(reinterpret_cast<intptr_t>(context) - 1);
  return CUDA_SUCCESS;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (const cudaError_t error = check_device(device)) return error;
  *properties = {"CUDA model",    size_t{8} << 30, machine().major,
                 machine().minor, machine().sms,   shared_kilobytes(machine()) << 10};
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  *value = attribute_of(machine(), attribute);
  return check_device(device);
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  const std::map<std::string_view, void*> functions = {
      {"cuCtxGetCurrent", reinterpret_cast<void*>(&cuCtxGetCurrent)},
      {"cuCtxSetCurrent", reinterpret_cast<void*>(&cuCtxSetCurrent)},
      {"cuTensorMapEncodeTiled", reinterpret_cast<void*>(&cuTensorMapEncodeTiled)}};
  const bool found = functions.contains(symbol) && version >= 12000;
  *function = found ? functions.at(symbol) : nullptr;
  if (result != nullptr) {
    *result = found ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}
