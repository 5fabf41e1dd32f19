#include "cuda/runtime.h"

#include "core/require.h"
#include "cuda/backend.h"

namespace trunkline::cuda {

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  const std::string reason = cudaGetErrorString(status);
  cudaGetLastError();  // so that it does not come back from an unrelated call
  fail<std::runtime_error>("CUDA failed while ", doing, ": ", reason);
}

void* find_in_driver(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
        "looking for a function of the driver");
  require<std::runtime_error>(function != nullptr, "the CUDA driver lacks ", name, ". Update it.");
  return function;
}

namespace {

struct Contexts {
  decltype(&cuCtxGetCurrent) get_current = TL_FROM_DRIVER(cuCtxGetCurrent);
  decltype(&cuCtxSetCurrent) set_current = TL_FROM_DRIVER(cuCtxSetCurrent);
  decltype(&cuDevicePrimaryCtxGetState) get_state = TL_FROM_DRIVER(cuDevicePrimaryCtxGetState);

  static const Contexts& get() {
    static const Contexts contexts;
    return contexts;
  }

  bool exists_on(int device) const {
    unsigned flags = 0;
    int is_active = 0;
    return get_state(device, &flags, &is_active) == CUDA_SUCCESS && is_active != 0;
  }
};

}  // namespace

OnDevice::OnDevice(int device) : device_(device) {
  check(cudaGetDevice(&before_), "looking for the GPU");
  Contexts::get().get_current(&context_);
  // A new thread has a current device but no context, which the driver's functions need.
  if (before_ != device_ || context_ == nullptr) check(cudaSetDevice(device_), "selecting the GPU");
}

OnDevice::~OnDevice() {
  if (before_ == device_) return;
  // Selecting a GPU that the process does not use would take hundreds of megabytes of it.
  if (Contexts::get().exists_on(before_)) cudaSetDevice(before_);
  Contexts::get().set_current(context_);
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
  const OutsideCapture outside;
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, on), "copying");
  check(cudaStreamSynchronize(on), "copying");
}

}  // namespace trunkline::cuda
