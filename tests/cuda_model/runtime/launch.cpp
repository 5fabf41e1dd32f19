// Checks a launch against the device's limits, then runs its blocks one after another.
#include <algorithm>
#include <climits>
#include <map>
#include <mutex>
#include <numeric>
#include <random>

#include "device/block.h"
#include "runtime/runtime.h"

namespace trunkline::cuda_model {
namespace {

constexpr size_t kSharedBytesByDefault = 48 << 10;

std::mutex mutex;  // also keeps two host threads from running a block each
std::map<std::pair<int, const void*>, size_t> shared_bytes_allowed;  // per device and kernel

bool starts_early(const cudaLaunchConfig_t& config) {
  return std::any_of(config.attrs, config.attrs + config.numAttrs, [](const auto& attribute) {
    return attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization &&
           attribute.val.programmaticStreamSerializationAllowed != 0;
  });
}

cudaError_t check_limits(const cudaLaunchConfig_t& config, const void* kernel) {
  int device = 0;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  const unsigned blocks = config.gridDim.x;
  const unsigned threads = config.blockDim.x;
  if (blocks < 1 || blocks > INT_MAX || threads < 1 || threads > kMaxBlockThreads) {
    return fail(cudaErrorInvalidConfiguration,
                text("cannot launch ", blocks, " blocks of ", threads, " threads"));
  }
  const size_t allowed =
      shared_bytes_allowed.try_emplace({device, kernel}, kSharedBytesByDefault).first->second;
  if (config.dynamicSmemBytes > allowed) {
    return fail(cudaErrorInvalidValue, text("the launch asks for ", config.dynamicSmemBytes,
                                            " bytes of shared memory, but ", "on device ", device,
                                            " the kernel is allowed ", allowed));
  }
  return cudaSuccess;
}

cudaError_t run(Grid& grid, const std::function<void()>& thread) {
  const Order order = machine().order;
  std::mt19937_64 random(machine().seed);
  std::vector<int> indices(grid.blocks);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::latest) std::reverse(indices.begin(), indices.end());
  if (order == Order::random) std::shuffle(indices.begin(), indices.end(), random);

  for (const int index : indices) {
    try {
      Block(grid, index, order, static_cast<uint32_t>(random())).run(thread);
    } catch (const Fault& caught) {
      return fail(cudaErrorLaunchFailure, text("CUDA model: block ", index, ": ", caught.message));
    }
  }
  return cudaSuccess;
}

}  // namespace

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  int device = 0;
  cudaDeviceProp properties;
  if (const cudaError_t error = cudaGetDevice(&device)) return error;
  if (const cudaError_t error = cudaGetDeviceProperties(&properties, device)) return error;
  if (static_cast<size_t>(bytes) > properties.sharedMemPerBlockOptin) {
    return fail(cudaErrorInvalidValue,
                text("a block cannot have ", bytes, " bytes of shared memory, only ",
                     properties.sharedMemPerBlockOptin));
  }
  const std::lock_guard lock(mutex);
  shared_bytes_allowed[{device, kernel}] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::function<void()>& thread) {
  const std::lock_guard lock(mutex);
  if (const cudaError_t error = check_limits(config, kernel)) return error;
  Grid grid{static_cast<int>(config.gridDim.x), static_cast<int>(config.blockDim.x),
            config.dynamicSmemBytes};
  if (const cudaError_t error = run(grid, thread)) return error;
  if (starts_early(config) && !grid.waited_for_prior_kernel) {
    return fail(cudaErrorLaunchFailure,
                "CUDA model: the kernel may start early, but never calls wait_for_prior_kernel");
  }
  return cudaSuccess;
}

}  // namespace trunkline::cuda_model
