// The library works on the arrays' GPU, and leaves the caller's thread as it found it.
#include <cuda.h>
#include <cuda_runtime.h>

#include <future>

#include "fixture.h"
#include "support/engine.h"

namespace trunkline::test {
namespace {

ON_EVERY_GPU(Devices);

// Its kernel needs more shared memory than a device allows until it is asked.
Case largest_dim() { return {.requests = lengths({100}), .dims = {256}}; }

TEST_P(Devices, EachWorksWhicheverIsCurrent) {
  const std::vector<GpuInfo> gpus = info().gpus;
  for (int current = static_cast<int>(gpus.size()) - 1; current >= 0; --current) {
    ASSERT_EQ(cudaSetDevice(current), cudaSuccess);
    for (int index = 0; index < std::ssize(gpus); ++index) {
      if (!gpus[index].supported) continue;
      const Scenario scenario(largest_dim());
      EXPECT_TRUE(matches_reference(scenario, scenario.run(Device::cuda(index))));
      int after = -1;
      ASSERT_EQ(cudaGetDevice(&after), cudaSuccess);
      EXPECT_EQ(after, current);
    }
  }
}

// Selecting device 0 again would make a context there, which takes hundreds of MB of its memory.
TEST_P(Devices, ANewThreadIsNotGivenAContextOnAnotherGpu) {
  void* function = nullptr;
  ASSERT_EQ(
      cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault),
      cudaSuccess);
  const Engine engine(GetParam(), largest_dim());
  std::async(std::launch::async, [&] {
    engine.attend();
    CUcontext context = nullptr;
    reinterpret_cast<decltype(&cuCtxGetCurrent)>(function)(&context);
    int current = -1;
    ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
    EXPECT_TRUE(context == nullptr || current == device().index);
  }).get();
  EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
}

}  // namespace
}  // namespace trunkline::test
