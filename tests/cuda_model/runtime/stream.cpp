// Streams, and what may not happen while one of them captures a graph.
#include <mutex>
#include <set>

#include "cuda_model/control.h"
#include "device/fault.h"
#include "runtime/runtime.h"

namespace trunkline::cuda_model {
namespace {

std::mutex mutex;
std::set<cudaStream_t> capturing;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;

bool is_capturing(cudaStream_t stream) {
  const std::lock_guard lock(mutex);
  return capturing.contains(stream);
}

bool any_is_capturing() {
  const std::lock_guard lock(mutex);
  return !capturing.empty();
}

cudaError_t refuse_if(bool during_capture, const char* call) {
  if (!during_capture) return cudaSuccess;
  return fail(cudaErrorStreamCaptureUnsupported, text(call, " while a stream is capturing"));
}

}  // namespace

ScopedCapture::ScopedCapture(cudaStream_t stream) : stream_(stream) {
  const std::lock_guard lock(mutex);
  capturing.insert(stream_);
}

ScopedCapture::~ScopedCapture() {
  const std::lock_guard lock(mutex);
  capturing.erase(stream_);
}

cudaError_t check_no_capture(const char* call) {
  return refuse_if(capture_mode != cudaStreamCaptureModeRelaxed && any_is_capturing(), call);
}

cudaError_t check_no_capture(const char* call, cudaStream_t stream) {
  if (const cudaError_t error = refuse_if(is_capturing(stream), call)) return error;
  return check_no_capture(call);
}

}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  *stream = new_handle<cudaStream_t>();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new_handle<cudaEvent_t>();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return check_no_capture(__func__, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t) { return check_no_capture(__func__); }

cudaError_t cudaDeviceSynchronize() { return refuse_if(any_is_capturing(), __func__); }

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
