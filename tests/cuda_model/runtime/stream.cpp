// Streams, and what may not happen while one of them captures a graph.
#include <map>
#include <mutex>
#include <vector>

#include "cuda_model/control.h"
#include "device/fault.h"
#include "runtime/runtime.h"

struct UserObject {
  std::shared_ptr<void> owned;
};

struct Graph {
  std::vector<std::unique_ptr<UserObject>> objects;
};

namespace trunkline::cuda_model {
namespace {

std::mutex mutex;
std::map<cudaStream_t, std::shared_ptr<Graph>> capturing;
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
  capturing[stream_] = std::make_shared<Graph>();
}

std::shared_ptr<void> ScopedCapture::graph() const {
  const std::lock_guard lock(mutex);
  return capturing.at(stream_);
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

cudaError_t check_stream_ordered(const char* call, cudaStream_t stream) {
  return is_capturing(stream) ? cudaSuccess : check_no_capture(call);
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

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long*, cudaGraph_t* graph) {
  cudaStreamIsCapturing(stream, status);
  const std::lock_guard lock(mutex);
  *graph = *status == cudaStreamCaptureStatusActive ? capturing.at(stream).get() : nullptr;
  return cudaSuccess;
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, void (*destroy)(void*),
                                 unsigned, unsigned) {
  *object = new UserObject{{pointer, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned,
                                      unsigned) {
  graph->objects.emplace_back(object);
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}
