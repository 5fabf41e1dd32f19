// The CUDA runtime, with exceptions and destructors.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>

namespace trunkline::cuda {

/// Throws std::runtime_error, saying what was being done.
void check(cudaError_t status, const char* doing);

/// Throws unless this build can run on the device.
void require_supported(int device);

struct Hardware {
  int sms;
  double peak_bytes_per_ns;
};

Hardware hardware_of(int device);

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
};

/// Lets this thread wait and free while a graph is being captured, which otherwise spoils it.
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

/// Device memory that is used from one stream at a time, though not always the same one, and is
/// freed after its last use without anyone waiting. Call it with its device current.
class StreamMemory {
 public:
  explicit StreamMemory(int device);
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;
  ~StreamMemory();

  /// These two bracket each use.
  void acquire(cudaStream_t stream);
  void release(cudaStream_t stream);

  /// Between them, makes it at least this large. Growing loses the contents; failing does not.
  void reserve(size_t bytes, cudaStream_t stream);

  std::byte* get() const { return static_cast<std::byte*>(memory_); }
  bool is_in_a_graph() const { return in_a_graph_; }

 private:
  int device_;
  void* memory_ = nullptr;
  size_t bytes_ = 0;
  cudaEvent_t last_use_ = nullptr;
  bool in_a_graph_ = false;
};

struct Launch {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  /// The kernel may start before the one ahead of it ends, and calls `wait_for_prior_kernel`.
  bool starts_early = false;
};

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
