// Streams run late when they are stalled, and capture follows the rules of the real runtime.
#include <thread>

#include "harness.h"

namespace trunkline::cuda_model {
namespace {

__global__ void add(const int* from, int amount, int* to) { *to = *from + amount; }

class Streams : public testing::Test {
 protected:
  Streams() {
    for (cudaStream_t* each : {&stream, &other}) {
      check(cudaStreamCreateWithFlags(each, cudaStreamNonBlocking));
    }
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    const cudaMemPoolProps properties{
        cudaMemAllocationTypePinned, {}, {cudaMemLocationTypeDevice, 0}};
    check(cudaMemPoolCreate(&pool, &properties));
  }

  ~Streams() override {
    cudaGraphExecDestroy(graph);
    cudaEventDestroy(event);
    cudaStreamDestroy(stream);
    cudaStreamDestroy(other);
  }

  static cudaError_t launch_add(cudaStream_t on, const void* from, int amount, void* to) {
    const cudaLaunchConfig_t config{1, 1, 0, on, nullptr, 0};
    return cudaLaunchKernelEx(&config, add, static_cast<const int*>(from), amount,
                              static_cast<int*>(to));
  }

  cudaError_t increase(cudaStream_t on, int amount) const {
    return launch_add(on, total.data(), amount, total.data());
  }

  /// With no wait, as only the model allows.
  int peek() const { return *total.data(); }

  void stall() const {
    check(cudaLaunchHostFunc(
        stream, [](void*) {}, nullptr));
  }

  cudaError_t capture(const std::function<void()>& calls,
                      cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal) {
    check(cudaStreamBeginCapture(stream, mode));
    calls();
    cudaGraph_t captured = nullptr;
    if (const cudaError_t error = cudaStreamEndCapture(stream, &captured)) return error;
    check(cudaGraphExecDestroy(graph));
    check(cudaGraphInstantiate(&graph, captured));
    return cudaGraphDestroy(captured);
  }

  DeviceArray<int> total{std::vector{0}};
  cudaStream_t stream = nullptr;
  cudaStream_t other = nullptr;
  cudaEvent_t event = nullptr;
  cudaMemPool_t pool = nullptr;
  cudaGraphExec_t graph = nullptr;
};

TEST_F(Streams, AStallHoldsUpOnlyWhatDependsOnIt) {
  stall();
  check(increase(stream, 1));
  check(cudaEventRecord(event, stream));
  check(increase(other, 10));
  check(cudaStreamWaitEvent(other, event));
  check(increase(other, 100));
  EXPECT_EQ(peek(), 10);
  check(cudaStreamSynchronize(other));
  EXPECT_EQ(peek(), 111);
}

TEST_F(Streams, ACopyReadsTheHostAtOnceAndWaitsToWriteIt) {
  stall();
  const Counts before = counts();
  int value = 5;
  check(cudaMemcpyAsync(total.data(), &value, sizeof value, cudaMemcpyDefault, stream));
  value = 0;
  check(increase(stream, 1));
  EXPECT_EQ(counts().waits, before.waits);
  check(cudaMemcpyAsync(&value, total.data(), sizeof value, cudaMemcpyDefault, stream));
  EXPECT_EQ(value, 6);
  EXPECT_EQ(counts().waits, before.waits + 1);
  EXPECT_EQ(counts().launches, before.launches + 1);
  EXPECT_EQ(cudaMemsetAsync(total.data(), 0, sizeof value + 1), cudaErrorInvalidValue);
}

TEST_F(Streams, WorkOnMemoryThatAnotherStreamFreedFailsTheWait) {
  void* memory = nullptr;
  check(cudaMallocFromPoolAsync(&memory, sizeof(int), pool, stream));
  stall();
  check(launch_add(stream, memory, 1, memory));
  check(cudaFreeAsync(memory, other));
  EXPECT_EQ(cudaStreamSynchronize(stream), cudaErrorIllegalAddress);
}

TEST_F(Streams, StreamsEventsAndMemoryBelongToTheirDevice) {
  check(cudaSetDevice(1));
  EXPECT_EQ(increase(stream, 1), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaEventRecord(event), cudaErrorInvalidResourceHandle);
  EXPECT_EQ(cudaMemsetAsync(total.data(), 0, 1), cudaErrorIllegalAddress);
#if __has_builtin(__builtin_clear_padding)
  EXPECT_EQ(increase(nullptr, 1), cudaErrorIllegalAddress);
#endif
  check(cudaSetDevice(0));
}

TEST_F(Streams, AGraphRunsOnlyWhenLaunchedWithTheParametersOfItsCapture) {
  check(capture([&] {
    for (int amount = 1; amount <= 2; ++amount) check(increase(stream, amount));
  }));
  EXPECT_EQ(peek(), 0);
  check(cudaGraphLaunch(graph, stream));
  check(cudaGraphLaunch(graph, other));
  EXPECT_EQ(peek(), 6);
}

TEST_F(Streams, AGraphsMemoryIsPoisonAtEachLaunch) {
  void* memory = nullptr;
  check(capture([&] {
    check(cudaMallocFromPoolAsync(&memory, sizeof(int), pool, stream));
    check(launch_add(stream, memory, 3, total.data()));
    check(cudaMemsetAsync(memory, 0, sizeof(int), stream));
    check(cudaFreeAsync(memory, stream));
  }));
  for (int launch = 0; launch < 2; ++launch) {
    check(cudaGraphLaunch(graph, stream));
    EXPECT_EQ(peek(), -1 + 3);
  }
  EXPECT_EQ(cudaMemsetAsync(memory, 0, 1), cudaErrorIllegalAddress);
}

TEST_F(Streams, AGraphFreesOnlyGraphMemoryAndMustFreeItToRunAgain) {
  void* memory = nullptr;
  check(capture([&] {
    check(cudaMallocFromPoolAsync(&memory, sizeof(int), pool, stream));
    EXPECT_EQ(cudaFreeAsync(total.data(), stream), cudaErrorInvalidValue);
  }));
  check(cudaGraphLaunch(graph, stream));
  EXPECT_EQ(cudaGraphLaunch(graph, stream), cudaErrorInvalidValue);
  check(cudaFreeAsync(memory, stream));
  check(cudaGraphLaunch(graph, stream));
  check(cudaFreeAsync(memory, stream));
}

TEST_F(Streams, AGraphKeepsItsUserObjectsUntilItsLastLaunchEnds) {
  bool destroyed = false;
  check(capture([&] {
    cudaStreamCaptureStatus status;
    cudaGraph_t captured = nullptr;
    cudaUserObject_t object = nullptr;
    const auto destroy = [](void* flag) { *static_cast<bool*>(flag) = true; };
    check(cudaStreamGetCaptureInfo(stream, &status, nullptr, &captured));
    check(cudaUserObjectCreate(&object, &destroyed, destroy, 1, cudaUserObjectNoDestructorSync));
    check(cudaGraphRetainUserObject(captured, object, 1, cudaGraphUserObjectMove));
  }));
  stall();
  check(cudaGraphLaunch(graph, stream));
  check(cudaGraphExecDestroy(std::exchange(graph, nullptr)));
  EXPECT_FALSE(destroyed);
  check(cudaStreamSynchronize(stream));
  EXPECT_TRUE(destroyed);
}

TEST_F(Streams, SomeCallsSpoilACaptureInAnyMode) {
  int on_host = 0;
  check(cudaEventRecord(event, other));
  const std::function<cudaError_t()> mistakes[] = {
      [&] { return cudaStreamSynchronize(stream); },
      [&] { return cudaDeviceSynchronize(); },
      [&] { return cudaMemcpyAsync(total.data(), &on_host, 1, cudaMemcpyDefault, stream); },
      [&] { return cudaStreamWaitEvent(stream, event); },
      [&] { return check(cudaEventRecord(event, stream)), cudaEventSynchronize(event); },
      [&] { return check(cudaEventRecord(event, stream)), cudaStreamWaitEvent(other, event); }};
  for (const auto& mistake : mistakes) {
    const auto calls = [&] {
      EXPECT_NE(mistake(), cudaSuccess);
      EXPECT_EQ(increase(stream, 1), cudaErrorStreamCaptureInvalidated);
    };
    EXPECT_EQ(capture(calls, cudaStreamCaptureModeRelaxed), cudaErrorStreamCaptureInvalidated);
  }
  EXPECT_EQ(cudaStreamWaitEvent(stream, event), cudaErrorCapturedEvent);
}

TEST_F(Streams, TheModesSayWhichThreadsMayWaitOrAllocateDuringACapture) {
  void* memory = nullptr;
  const std::function<cudaError_t()> unsafe_calls[] = {
      [&] { return cudaMalloc(&memory, 0); },
      [&] { return cudaFree(nullptr); },
      [&] { return cudaMallocFromPoolAsync(&memory, 0, pool, other); },
      [&] { return cudaFreeAsync(nullptr, other); },
      [&] { return cudaStreamSynchronize(other); },
      [&] { return cudaEventSynchronize(event); }};
  for (const auto& call : unsafe_calls) {
    const auto relaxed = [&] {
      cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
      cudaThreadExchangeStreamCaptureMode(&mode);
      call();
      cudaThreadExchangeStreamCaptureMode(&mode);
    };
    const auto on_another_thread = [&] { std::thread(call).join(); };
    EXPECT_EQ(capture(call), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(capture(on_another_thread), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(capture(relaxed), cudaSuccess);
    EXPECT_EQ(capture(call, cudaStreamCaptureModeThreadLocal), cudaErrorStreamCaptureInvalidated);
    EXPECT_EQ(capture(on_another_thread, cudaStreamCaptureModeThreadLocal), cudaSuccess);
    EXPECT_EQ(capture(call, cudaStreamCaptureModeRelaxed), cudaSuccess);
  }
}

}  // namespace
}  // namespace trunkline::cuda_model
