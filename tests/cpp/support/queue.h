// A device's stream, with graphs and stalls.
#pragma once

#include <cstddef>
#include <cstring>
#include <functional>
#include <memory>

#include "trunkline/view.h"

namespace trunkline::test {

using Calls = std::function<void()>;

/// The CPU's, on which work runs as it is issued. That lets one test serve every back end.
class Queue {
 public:
  virtual ~Queue() = default;

  virtual Stream stream() const { return nullptr; }
  virtual void wait() const {}

  /// Within the device, and with no wait.
  virtual void copy(void* to, const void* from, std::size_t bytes) const {
    std::memcpy(to, from, bytes);
  }

  /// Captures `calls` in the strictest mode. The result owns the graph, and launches it here.
  virtual Calls capture(const Calls& calls) const { return calls; }

  /// Holds up the stream while `calls` runs. Returns false if they waited for it.
  virtual bool stalled(const Calls& calls) const {
    calls();
    return true;
  }
};

/// Through the CUDA runtime, or its model. Only builds that have one of those link it.
std::unique_ptr<Queue> cuda_queue(Device device);

}  // namespace trunkline::test
