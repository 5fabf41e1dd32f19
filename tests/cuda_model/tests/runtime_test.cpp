// The stand-ins for the runtime and the driver refuse what the real ones do.
#include <thread>

#include "harness.h"

namespace trunkline::cuda_model {
namespace {

__global__ void nothing() {}
__global__ void read_shared(int* out) { *out = std::exchange(shared_as<int>(), 0); }

TEST(Runtime, FreshMemoryIsPoison) {
  const int before = live_allocations();
  const DeviceArray<int> out(2);
  EXPECT_EQ(live_allocations(), before + 1);
  check(run(read_shared, {1, sizeof(int), 2}, out.data()));
  EXPECT_EQ(out.read(), (std::vector{-1, -1}));
}

TEST(Runtime, LaunchesHaveLimits) {
  EXPECT_EQ(run(nothing, {1024}), cudaSuccess);
  EXPECT_EQ(run(nothing, {1025}), cudaErrorInvalidConfiguration);
  EXPECT_EQ(run(nothing, {32, 0, 0}), cudaErrorInvalidConfiguration);
  EXPECT_EQ(cudaGetLastError(), cudaErrorInvalidConfiguration);
  EXPECT_EQ(cudaGetLastError(), cudaSuccess);
}

TEST(Runtime, MuchSharedMemoryNeedsAnOptInOnEachDevice) {
  const auto allow = [](int bytes) {
    return cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  constexpr int kMost = 227 << 10;
  EXPECT_EQ(run(nothing, {1, kMost}), cudaErrorInvalidValue);
  EXPECT_EQ(allow(kMost + 1), cudaErrorInvalidValue);
  check(allow(kMost));
  EXPECT_EQ(run(nothing, {1, kMost}), cudaSuccess);
  check(cudaSetDevice(1));
  EXPECT_EQ(run(nothing, {1, kMost}), cudaErrorInvalidValue);
  EXPECT_EQ(cudaSetDevice(2), cudaErrorInvalidDevice);
  check(cudaSetDevice(0));
  check(allow(0));
}

TEST(Runtime, SharedMemoryFollowsTheComputeCapability) {
  for (const auto [major, minor, kilobytes] :
       {std::array{8, 0, 163}, {8, 6, 99}, {8, 9, 99}, {9, 0, 227}, {10, 0, 227}, {12, 0, 99}}) {
    const ScopedMachine scope({.major = major, .minor = minor});
    int bytes = 0;
    check(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, 0));
    EXPECT_EQ(bytes, kilobytes << 10);
    EXPECT_EQ(cudaFuncSetAttribute(nothing, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes + 1),
              cudaErrorInvalidValue);
  }
}

TEST(Runtime, ANewThreadHasNoContext) {
  const auto context = [] {
    CUcontext current = nullptr;
    cuCtxGetCurrent(&current);
    return current;
  };
  std::thread([&] {
    EXPECT_EQ(context(), nullptr);
    check(cudaSetDevice(1));
    CUcontext second = context();
    check(cudaSetDevice(0));
    cuCtxSetCurrent(second);
    int device = 0;
    check(cudaGetDevice(&device));
    EXPECT_EQ(device, 1);
    cuCtxSetCurrent(nullptr);
    EXPECT_EQ(context(), nullptr);
  }).join();
}

TEST(Runtime, TensorMapsHaveLimits) {
  const DeviceArray<uint16_t> values(4096);
  const auto accepts = [&](void (*change)(Tensor&)) {
    Tensor tensor{values.data(), {64, 64, 1, 1}, {128, 8192, 8192}, {64, 256, 1, 1}};
    change(tensor);
    CUtensorMap map;
    return tensor.encode(map) == CUDA_SUCCESS;
  };
  EXPECT_TRUE(accepts([](Tensor&) {}));
  EXPECT_FALSE(accepts([](Tensor& t) { t.data = static_cast<char*>(t.data) + 8; }));
  EXPECT_FALSE(accepts([](Tensor& t) { t.extents[3] = 0; }));
  EXPECT_FALSE(accepts([](Tensor& t) { t.stride_bytes[0] = 136; }));
  EXPECT_FALSE(accepts([](Tensor& t) { t.stride_bytes[2] = 1ULL << 40; }));
  EXPECT_FALSE(accepts([](Tensor& t) { t.box[0] = 128; }));
  EXPECT_FALSE(accepts([](Tensor& t) { t.box[1] = 257; }));
}

}  // namespace
}  // namespace trunkline::cuda_model
