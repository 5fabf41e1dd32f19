// The CUDA runtime, with exceptions and destructors.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace trunkline::cuda {

/// Throws std::runtime_error, saying what was being done.
void check(cudaError_t status, const char* doing);

/// The driver's functions are found at run time, so that the library loads where there is none.
void* find_in_driver(const char* name);

#define TL_FROM_DRIVER(function) reinterpret_cast<decltype(&(function))>(find_in_driver(#function))

/// A GPU, as far as a plan may use it.
struct Hardware {
  int capability;
  int sms;
  int shared_bytes;  ///< the most for one block
  int cache_bytes;   ///< of the L2
  double peak_bytes_per_ns;
  bool starts_early;  ///< see `Launch`
};

/// Makes a device current, and the caller's current again afterwards.
class OnDevice {
 public:
  explicit OnDevice(int device);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

 private:
  int device_;
  int before_ = 0;
  CUcontext context_ = nullptr;
};

/// Lets this thread wait, allocate and free while any thread captures a graph, which otherwise
/// spoils it.
class OutsideCapture {
 public:
  OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;
  ~OutsideCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

bool is_capturing(cudaStream_t stream);

struct Launch {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  /// The kernel may start before the one ahead of it ends, and calls `wait_for_prior_kernel`.
  bool starts_early = false;
};

template <class Params>
void allow_shared_bytes(void (*kernel)(Params), int bytes) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "loading a kernel");
}

template <class Params>
void launch(void (*kernel)(Params), const Launch& shape, cudaStream_t stream,
            const Params& params) {
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(shape.blocks));
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  config.stream = stream;
  config.attrs = &early;
  config.numAttrs = shape.starts_early ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, params), "launching a kernel");
}

}  // namespace trunkline::cuda
