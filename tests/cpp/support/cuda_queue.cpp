#include <cuda_runtime.h>

#include <atomic>
#include <chrono>
#include <future>
#include <stdexcept>
#include <thread>

#include "support/queue.h"

namespace trunkline::test {
namespace {

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

struct Gate {
  /// Runs in the stream, and takes over the pointer that it is given.
  static void pass(void* owner) {
    using namespace std::chrono_literals;
    const std::unique_ptr<std::shared_ptr<Gate>> gate(static_cast<std::shared_ptr<Gate>*>(owner));
    (*gate)->opened.wait_for(2s);
    (*gate)->passed = true;
    std::this_thread::sleep_for(10ms);  // for work on the wrong stream to get ahead
  }

  std::future<void> opened;
  std::atomic<bool> passed = false;
};

class CudaQueue final : public Queue {
 public:
  explicit CudaQueue(Device device) {
    int before = 0;
    check(cudaGetDevice(&before));
    check(cudaSetDevice(device.index));
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    check(cudaSetDevice(before));
  }

  CudaQueue(const CudaQueue&) = delete;

  ~CudaQueue() override {
    cudaStreamSynchronize(stream_);
    cudaStreamDestroy(stream_);
  }

  Stream stream() const override { return stream_; }
  void wait() const override { check(cudaStreamSynchronize(stream_)); }

  void copy(void* to, const void* from, std::size_t bytes) const override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  }

  Calls capture(const Calls& calls) const override {
    cudaGraph_t graph = nullptr;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeGlobal));
    try {
      calls();
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      throw;
    }
    check(cudaStreamEndCapture(stream_, &graph));
    cudaGraphExec_t executable = nullptr;
    check(cudaGraphInstantiate(&executable, graph, 0));
    check(cudaGraphDestroy(graph));
    return [owned = std::shared_ptr<CUgraphExec_st>(executable, cudaGraphExecDestroy),
            stream = stream_] { check(cudaGraphLaunch(owned.get(), stream)); };
  }

  bool stalled(const Calls& calls) const override {
    std::promise<void> closed;  // its end opens the gate
    const auto gate = std::make_shared<Gate>();
    gate->opened = closed.get_future();
    check(cudaLaunchHostFunc(stream_, Gate::pass, new std::shared_ptr(gate)));
    calls();
    return !gate->passed;
  }

 private:
  cudaStream_t stream_ = nullptr;
};

}  // namespace

std::unique_ptr<Queue> cuda_queue(Device device) { return std::make_unique<CudaQueue>(device); }

}  // namespace trunkline::test
