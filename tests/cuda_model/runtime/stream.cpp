#include "runtime/stream.h"

#include <algorithm>
#include <map>
#include <optional>

#include "runtime/graph.h"

struct CUevent_st {
  int device;
  trunkline::cuda_model::Progress recorded{};
  bool captured = false;  ///< It was last recorded during a capture.
  std::weak_ptr<trunkline::cuda_model::Capture> capture{};
};

namespace trunkline::cuda_model {
namespace {

struct Streams {
  std::map<int, std::shared_ptr<Queue>> by_default;  // per device
  std::map<cudaStream_t, std::shared_ptr<Queue>> created;
  std::vector<std::shared_ptr<Queue>> busy;  // so a destroyed stream still finishes its work
  std::optional<Refusal> late_failure;
  uintptr_t last_handle = 0x1000;
};

// Never destroyed, since static objects may call CUDA as the program exits.
Streams& streams = *new Streams;

void advance_all() {
  for (;;) {
    const auto ready = std::ranges::find_if(streams.busy, &Queue::can_advance);
    if (ready == streams.busy.end()) return;
    (*ready)->advance();
  }
}

void finish_waiting() {
  ++counted.waits;
  advance_all();
  if (const auto failure = std::exchange(streams.late_failure, {})) throw Refusal(*failure);
}

CUevent_st& uncaptured(cudaEvent_t event, const char* call) {
  if (!event->captured) return *event;
  if (const auto capture = event->capture.lock()) capture->spoilt = true;
  refuse(cudaErrorCapturedEvent, call, " on an event that was recorded during a capture");
}

}  // namespace

bool Progress::is_complete() const { return !queue || queue->done() >= count; }

void Progress::complete() const {
  while (!is_complete()) queue->advance();
}

Queue& Queue::of(cudaStream_t stream) {
  if (stream == nullptr) {
    const int device = use_current_device();
    std::shared_ptr<Queue>& queue = streams.by_default[device];
    if (!queue) queue = std::make_shared<Queue>(device);
    return *queue;
  }
  if (!streams.created.contains(stream)) {
    refuse(cudaErrorInvalidResourceHandle, "there is no stream ", stream);
  }
  return *streams.created.at(stream);
}

void Queue::submit(Task task) {
  if (capture) return capture->add(std::move(task));
  if (tasks_.empty() && !task.stalls && task.after.is_complete()) return task.run();
  if (tasks_.empty()) streams.busy.push_back(shared_from_this());
  tasks_.push_back(std::move(task));
}

bool Queue::can_advance() const {
  return !tasks_.front().stalls && tasks_.front().after.is_complete();
}

void Queue::advance() {
  const std::shared_ptr<Queue> self = shared_from_this();
  tasks_.front().after.complete();
  try {
    tasks_.front().run();
  } catch (const Refusal& failure) {
    if (!streams.late_failure) streams.late_failure = failure;
  }
  tasks_.pop_front();
  ++done_;
  if (tasks_.empty()) std::erase(streams.busy, self);
}

void wait_for(const Progress& progress) {
  progress.complete();
  finish_waiting();
}

void wait_for_device(int device) {
  for (const std::shared_ptr<Queue>& queue : std::vector(streams.busy)) {
    if (queue->device == device) queue->progress().complete();
  }
  finish_waiting();
}

}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return api_call([&] {
    if (flags != cudaStreamNonBlocking) {
      refuse(cudaErrorInvalidValue, "the model has only non-blocking streams");
    }
    *stream = reinterpret_cast<cudaStream_t>(++streams.last_handle);
    streams.created[*stream] = std::make_shared<Queue>(use_current_device());
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return api_call([&] {
    require_not_capturing("cudaStreamDestroy", Queue::of(stream));
    streams.created.erase(stream);
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return api_call([&] {
    require_not_capturing("cudaStreamSynchronize", Queue::of(stream));
    require_safe("cudaStreamSynchronize");
    wait_for(Queue::of(stream).progress());
  });
}

cudaError_t cudaDeviceSynchronize() {
  return api_call([] {
    const int device = use_current_device();
    for (const auto& [handle, queue] : streams.created) {
      if (queue->device == device) require_not_capturing("cudaDeviceSynchronize", *queue);
    }
    wait_for_device(device);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* data) {
  return api_call(
      [&] { Queue::of(stream).submit({.run = [=] { function(data); }, .stalls = true}); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return api_call([&] { *event = new CUevent_st{use_current_device()}; });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return api_call([&] { delete event; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return api_call([&] {
    Queue& queue = Queue::of(stream);
    if (queue.device != event->device) {
      refuse(cudaErrorInvalidResourceHandle, "an event of device ", event->device,
             " is recorded on a stream of device ", queue.device);
    }
    *event = {event->device, queue.progress(), queue.capture != nullptr, queue.capture};
  });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return api_call([&] {
    require_safe("cudaEventSynchronize");
    wait_for(uncaptured(event, "cudaEventSynchronize").recorded);
  });
}

// On a GPU, waiting for a captured event draws a stream into the capture. The model has no such
// forks, and refuses them.
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return api_call([&] {
    Queue& queue = Queue::of(stream);
    if (queue.capture && queue.capture == event->capture.lock()) return;
    const Progress& recorded = uncaptured(event, "cudaStreamWaitEvent").recorded;
    if (!recorded.queue) return;
    if (queue.capture) {
      queue.capture->spoil(cudaErrorStreamCaptureIsolation,
                           "a capturing stream waits for an event from outside its capture");
    }
    queue.submit({.run = [] {}, .after = recorded});
  });
}
