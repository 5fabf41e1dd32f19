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
