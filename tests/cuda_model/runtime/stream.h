// Streams and events.
#pragma once

#include <deque>
#include <functional>
#include <memory>

#include "runtime/runtime.h"

namespace trunkline::cuda_model {

struct Capture;
class Queue;

/// The first `count` tasks ever issued to a stream. The default is no work at all.
struct Progress {
  std::shared_ptr<Queue> queue;
  uint64_t count = 0;

  bool is_complete() const;
  void complete() const;
};

struct Task {
  std::function<void()> run;
  Progress after{};
  bool stalls = false;  ///< It runs only when the host waits for it.
};

/// A stream. Work runs as soon as it is issued, unless a task ahead of it holds it up.
class Queue : public std::enable_shared_from_this<Queue> {
 public:
  /// Null is the current device's default stream.
  static Queue& of(cudaStream_t stream);

  explicit Queue(int device) : device(device) {}

  /// Issues the task or, during a capture, adds it to the graph.
  void submit(Task task);

  Progress progress() { return {shared_from_this(), done_ + tasks_.size()}; }
  uint64_t done() const { return done_; }
  bool can_advance() const;

  /// Runs the oldest task, after whatever that waits for.
  void advance();

  const int device;
  std::shared_ptr<Capture> capture;

 private:
  std::deque<Task> tasks_;
  uint64_t done_ = 0;
};

/// The host waits. A failure of work that ran late is reported here, as on a GPU.
void wait_for(const Progress& progress);
void wait_for_device(int device);

}  // namespace trunkline::cuda_model
