#include "runtime/graph.h"

struct CUgraphExec_st {
  std::shared_ptr<const CUgraph_st> graph;
  trunkline::cuda_model::Progress last_launch{};
};

struct CUuserObject_st {
  std::shared_ptr<void> owned;
};

namespace trunkline::cuda_model {
namespace {

std::vector<Capture*>& captures = *new std::vector<Capture*>;
unsigned long long last_id = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

bool forbids_this_thread(const Capture& capture) {
  if (thread_mode == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id()) {
    return capture.mode != cudaStreamCaptureModeRelaxed;
  }
  return thread_mode == cudaStreamCaptureModeGlobal && capture.mode == cudaStreamCaptureModeGlobal;
}

cudaStreamCaptureStatus status_of(const Capture* capture) {
  if (capture == nullptr) return cudaStreamCaptureStatusNone;
  return capture->spoilt ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

void require_unspoilt(const Capture& capture) {
  if (capture.spoilt) refuse(cudaErrorStreamCaptureInvalidated, "an error has spoilt the capture");
}

}  // namespace

void Capture::add(Task task) {
  require_unspoilt(*this);
  graph->tasks.push_back(std::move(task));
}

void Capture::spoil(cudaError_t error, const std::string& message) {
  spoilt = true;
  refuse(error, message);
}

void require_not_capturing(const char* call, const Queue& queue) {
  if (!queue.capture) return;
  queue.capture->spoil(cudaErrorStreamCaptureUnsupported, text(call, " on a capturing stream"));
}

void require_safe(const char* call) {
  for (Capture* capture : captures) {
    if (!forbids_this_thread(*capture)) continue;
    capture->spoil(cudaErrorStreamCaptureUnsupported, text(call, " while a stream is capturing"));
  }
}

}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  return api_call([&] {
    if (stream == nullptr) {
      refuse(cudaErrorStreamCaptureUnsupported, "the default stream cannot be captured");
    }
    Queue& queue = Queue::of(stream);
    require_not_capturing("cudaStreamBeginCapture", queue);
    queue.capture = std::make_shared<Capture>(Capture{mode, ++last_id});
    captures.push_back(queue.capture.get());
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  *graph = nullptr;
  return api_call([&] {
    const std::shared_ptr<Capture> capture = std::move(Queue::of(stream).capture);
    if (!capture) refuse(cudaErrorInvalidValue, "the stream is not capturing");
    std::erase(captures, capture.get());
    require_unspoilt(*capture);
    *graph = capture->graph.release();
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph) {
  return api_call([&] {
    const Capture* capture = Queue::of(stream).capture.get();
    *status = status_of(capture);
    if (*status != cudaStreamCaptureStatusActive) return;
    if (id != nullptr) *id = capture->id;
    if (graph != nullptr) *graph = capture->graph.get();
  });
}

cudaError_t cudaUserObjectCreate(cudaUserObject_t* object, void* pointer, void (*destroy)(void*),
                                 unsigned, unsigned) {
  *object = new CUuserObject_st{{pointer, destroy}};
  return cudaSuccess;
}

cudaError_t cudaGraphRetainUserObject(cudaGraph_t graph, cudaUserObject_t object, unsigned,
                                      unsigned) {
  return api_call([&] {
    const std::unique_ptr<CUuserObject_st> moved(object);
    if (graph == nullptr) refuse(cudaErrorInvalidValue, "the graph is null");
    graph->user_objects.push_back(moved->owned);
  });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long) {
  return api_call([&] { *executable = new CUgraphExec_st{std::make_shared<CUgraph_st>(*graph)}; });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  return api_call([&] {
    Queue& queue = Queue::of(stream);
    require_not_capturing("cudaGraphLaunch", queue);
    queue.submit({.run = [] {}, .after = executable->last_launch});
    for (const Task& task : executable->graph->tasks) queue.submit(task);
    queue.submit({[keeps_user_objects = executable->graph] {}});
    executable->last_launch = queue.progress();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return api_call([&] { delete graph; });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return api_call([&] { delete executable; });
}
