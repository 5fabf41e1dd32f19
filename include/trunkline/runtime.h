// The machine: what it has, what trunkline uses of it, and memory on its devices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "trunkline/view.h"

namespace trunkline {

struct GpuInfo {
  std::string name;
  int compute_capability = 0;  ///< 90 for Hopper
  int sms = 0;
  std::int64_t memory_bytes = 0;
  bool supported = false;  ///< whether this build has kernels for it
  std::string kernel;      ///< that new plans use on it: "sm90", "sm80", or empty if unsupported
};

struct Info {
  std::string version;
  std::string isa;                ///< the CPU instruction set that new plans use
  std::vector<std::string> isas;  ///< all that this build and this CPU can run, best first
  int threads = 0;                ///< the most that a CPU call uses
  bool cuda_built = false;
  std::vector<GpuInfo> gpus;  ///< by device index
};

Info info();

/// Limits the threads of CPU calls. 0 follows OpenMP, hence OMP_NUM_THREADS and PyTorch.
void set_num_threads(int threads);

/// Chooses one of `Info::isas` for new plans. Empty restores the default: TRUNKLINE_ISA if that is
/// set, else the best.
void set_isa(std::string_view isa);

/// "sm80" makes new plans use that kernel on Hopper too. Empty restores the default:
/// TRUNKLINE_GPU_KERNEL if that is set, else each GPU's best.
void set_gpu_kernel(std::string_view kernel);

/// Uninitialised memory on a device, aligned to 64 bytes or more.
std::shared_ptr<void> allocate(Device device, std::size_t bytes);

/// Copies between `device` and the host, in either direction, after the work queued on `stream`.
/// The copy is complete on return.
void copy(Device device, void* to, const void* from, std::size_t bytes, Stream stream = nullptr);

/// The two limits of the CPU that bound any attention kernel, on the threads and instruction set
/// in use. Each call is one short trial.
double measure_read_bytes_per_second(const void* memory, std::size_t bytes);
double measure_flops_per_second(DType dtype);

}  // namespace trunkline
