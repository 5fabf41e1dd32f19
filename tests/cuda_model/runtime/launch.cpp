// Checks a launch against the device's limits, then runs its blocks one after another.
#include <algorithm>
#include <climits>
#include <map>
#include <numeric>
#include <random>

#include "device/block.h"
#include "runtime/memory.h"
#include "runtime/stream.h"

namespace trunkline::cuda_model {
namespace {

constexpr size_t kSharedBytesByDefault = 48 << 10;

std::map<std::pair<int, const void*>, size_t> shared_bytes_allowed;  // per device and kernel

bool starts_early(const cudaLaunchConfig_t& config) {
  return std::any_of(config.attrs, config.attrs + config.numAttrs, [](const auto& attribute) {
    return attribute.id == cudaLaunchAttributeProgrammaticStreamSerialization &&
           attribute.val.programmaticStreamSerializationAllowed != 0;
  });
}

void check_limits(const cudaLaunchConfig_t& config, const void* kernel, int device) {
  const unsigned blocks = config.gridDim.x;
  const unsigned threads = config.blockDim.x;
  if (blocks < 1 || blocks > INT_MAX || threads < 1 || threads > kMaxBlockThreads) {
    refuse(cudaErrorInvalidConfiguration, "cannot launch ", blocks, " blocks of ", threads,
           " threads");
  }
  const size_t allowed = std::min(
      shared_bytes_allowed.try_emplace({device, kernel}, kSharedBytesByDefault).first->second,
      machine().max_shared_bytes());
  if (config.dynamicSmemBytes > allowed) {
    refuse(cudaErrorInvalidValue, "the launch asks for ", config.dynamicSmemBytes,
           " bytes of shared memory, but on device ", device, " the kernel is allowed ", allowed);
  }
  if (starts_early(config) && machine().major < 9) {
    refuse(cudaErrorNotSupported, "starting early needs compute capability 9.0 or later");
  }
}

void run(Grid grid, bool starts_early, const std::function<void()>& thread) {
  const Order order = machine().order;
  std::mt19937_64 random(machine().seed);
  std::vector<int> indices(grid.blocks);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == Order::latest) std::reverse(indices.begin(), indices.end());
  if (order == Order::random) std::shuffle(indices.begin(), indices.end(), random);

  SharedMemory shared(grid.shared_bytes, grid.threads);
  for (const int index : indices) {
    try {
      Block(grid, shared, index, order, static_cast<uint32_t>(random())).run(thread);
    } catch (const Fault& caught) {
      refuse(cudaErrorLaunchFailure, "CUDA model: block ", index, ": ", caught.message);
    }
  }
  if (starts_early && !grid.waited_for_prior_kernel) {
    refuse(cudaErrorLaunchFailure,
           "CUDA model: the kernel may start early, but never calls wait_for_prior_kernel");
  }
}

}  // namespace

cudaError_t allow_shared_bytes(const void* kernel, int bytes) {
  return api_call([&] {
    if (static_cast<size_t>(bytes) > machine().max_shared_bytes()) {
      refuse(cudaErrorInvalidValue, "a block cannot have ", bytes, " bytes of shared memory, only ",
             machine().max_shared_bytes());
    }
    shared_bytes_allowed[{use_current_device(), kernel}] = bytes;
  });
}

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   const std::vector<const void*>& parameter_words,
                   const std::function<void()>& thread) {
  return api_call([&] {
    const int device = use_current_device();
    Queue& queue = Queue::of(config.stream);
    if (queue.device != device) {
      refuse(cudaErrorInvalidResourceHandle, "device ", device,
             " is current, but the stream is of device ", queue.device);
    }
    check_limits(config, kernel, device);
    const Grid grid{static_cast<int>(config.gridDim.x), static_cast<int>(config.blockDim.x),
                    config.dynamicSmemBytes};
    ++counted.launches;
    queue.submit(
        {[grid, thread, early = starts_early(config), uses = Uses(parameter_words, device)] {
          uses.require_mapped();
          run(grid, early, thread);
        }});
  });
}

}  // namespace trunkline::cuda_model
