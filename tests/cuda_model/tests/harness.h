// What the tests need to run a kernel, on the model or on a GPU.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>
#include <gtest/gtest.h>

#include <array>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "cuda/ptx/thread.cuh"

#ifndef __CUDACC__
#include "cuda_model/control.h"
#endif

namespace trunkline::cuda_model {

inline void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

template <class T>
class DeviceArray {
 public:
  explicit DeviceArray(size_t size) : size_(size) { check(cudaMalloc(&data_, size * sizeof(T))); }
  explicit DeviceArray(const std::vector<T>& values) : DeviceArray(values.size()) {
    copy(data_, values.data());
  }
  DeviceArray(const DeviceArray&) = delete;
  ~DeviceArray() { cudaFree(data_); }

  T* data() const { return static_cast<T*>(data_); }

  std::vector<T> read() const {
    std::vector<T> values(size_);
    copy(values.data(), data_);
    return values;
  }

 private:
  void copy(void* to, const void* from) const {
    check(cudaMemcpyAsync(to, from, size_ * sizeof(T), cudaMemcpyDefault));
    check(cudaDeviceSynchronize());
  }

  void* data_ = nullptr;
  size_t size_;
};

struct Shape {
  unsigned threads;
  size_t shared_bytes = 0;
  unsigned blocks = 1;
  bool starts_early = false;
};

template <class... Parameters, class... Arguments>
cudaError_t run(void (*kernel)(Parameters...), Shape shape, const Arguments&... arguments) {
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization, {}};
  early.val.programmaticStreamSerializationAllowed = shape.starts_early;
  const cudaLaunchConfig_t config{shape.blocks, shape.threads, shape.shared_bytes,
                                  nullptr,      &early,        1};
  const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments...);
  return error != cudaSuccess ? error : cudaDeviceSynchronize();
}

template <class T>
TL_DEVICE T& shared_as() {
  return *static_cast<T*>(ptx::dynamic_shared());
}

/// Innermost axis first.
struct Tensor {
  void* data;
  std::array<cuuint64_t, 4> extents;
  std::array<cuuint64_t, 3> stride_bytes;
  std::array<cuuint32_t, 4> box;

  CUresult encode(CUtensorMap& map) const {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault));
    const cuuint32_t steps[4] = {1, 1, 1, 1};
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
        &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, data, extents.data(), stride_bytes.data(),
        box.data(), steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
        CU_TENSOR_MAP_L2_PROMOTION_NONE, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  }
};

/// Runs once on a GPU, and once per order on the model. There, what every GPU from 8.0 has runs on
/// both the oldest and Hopper.
template <bool kHopperOnly>
class Instruction : public testing::TestWithParam<int> {
#ifdef __CUDACC__
 public:
  static constexpr int kRuns = 1;

  void SetUp() override {
    cudaDeviceProp device;
    const int major = cudaGetDeviceProperties(&device, 0) == cudaSuccess ? device.major : 0;
    if (kHopperOnly ? major != 9 : major < 8) {
      GTEST_SKIP() << "needs a GPU of compute capability "
                   << (kHopperOnly ? "9.0" : "8.0 or later");
    }
  }
#else
 public:
  static constexpr int kRuns = 5;

 private:
  ScopedMachine machine_{{.major = kHopperOnly || GetParam() == kRuns - 1 ? 9 : 8,
                          .order = GetParam() < 2 ? static_cast<Order>(GetParam()) : Order::random,
                          .seed = static_cast<uint64_t>(GetParam())}};
#endif
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class
#define TL_SUITE(Suite, hopper_only)                \
  class Suite : public Instruction<hopper_only> {}; \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Range(0, Suite::kRuns))
// NOLINTEND(bugprone-macro-parentheses)
#define TL_INSTRUCTION_SUITE(Suite) TL_SUITE(Suite, false)
#define TL_HOPPER_SUITE(Suite) TL_SUITE(Suite, true)

}  // namespace trunkline::cuda_model
