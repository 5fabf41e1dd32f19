#include "cuda/stream_memory.h"

#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "cuda/runtime.h"

namespace trunkline::cuda {

struct StreamMemory::Block {
  int device = 0;
  void* memory = nullptr;
  cudaEvent_t last_use = nullptr;
};

namespace {

using Block = StreamMemory::Block;

/// Our own pool, since the default one gives its memory back at every synchronisation.
struct Pool {
  cudaMemPool_t memory = nullptr;
  cudaStream_t aside = nullptr;  ///< for what must not wait on a caller's stream, or be captured
};

/// Never destroyed, since a plan in a static variable would outlive it.
struct Registry {
  std::mutex pools_mutex;
  std::map<int, Pool> pools;
  std::mutex retired_mutex;
  std::vector<Block> retired;

  static Registry& get() {
    static auto& registry = *new Registry;
    return registry;
  }
};

const Pool& pool_of(int device) {
  const std::scoped_lock lock(Registry::get().pools_mutex);
  Pool& pool = Registry::get().pools[device];
  if (pool.memory == nullptr) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location.type = cudaMemLocationTypeDevice;
    properties.location.id = device;
    check(cudaStreamCreateWithFlags(&pool.aside, cudaStreamNonBlocking), "creating a stream");
    check(cudaMemPoolCreate(&pool.memory, &properties), "creating a memory pool");
    uint64_t kept_bytes = uint64_t{512} << 20;
    check(cudaMemPoolSetAttribute(pool.memory, cudaMemPoolAttrReleaseThreshold, &kept_bytes),
          "creating a memory pool");
  }
  return pool;
}

/// A graph may be a block's last owner, and its callback may not call CUDA. So the freeing waits
/// for the next time that any plan's memory comes or goes.
void retire(Block* block) {
  const std::unique_ptr<Block> owned(block);
  const std::scoped_lock lock(Registry::get().retired_mutex);
  Registry::get().retired.push_back(*block);
}

void free_retired() {
  std::unique_lock lock(Registry::get().retired_mutex);
  const std::vector<Block> blocks = std::exchange(Registry::get().retired, {});
  lock.unlock();
  const OutsideCapture outside;
  for (const Block& block : blocks) {
    if (block.last_use == nullptr) continue;
    const OnDevice current(block.device);
    cudaStream_t aside = pool_of(block.device).aside;
    cudaStreamWaitEvent(aside, block.last_use, 0);
    if (block.memory != nullptr) cudaFreeAsync(block.memory, aside);
    cudaEventDestroy(block.last_use);
  }
}

void share_with_graph(const std::shared_ptr<Block>& block, cudaStream_t capturing) {
  const char* doing = "giving a plan's memory to a graph";
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  check(cudaStreamGetCaptureInfo(capturing, &status, nullptr, &graph), doing);
  auto owner = std::make_unique<std::shared_ptr<Block>>(block);
  const auto drop = [](void* pointer) { delete static_cast<std::shared_ptr<Block>*>(pointer); };
  cudaUserObject_t object = nullptr;
  check(cudaUserObjectCreate(&object, owner.get(), +drop, 1, cudaUserObjectNoDestructorSync),
        doing);
  static_cast<void>(owner.release());
  check(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), doing);
}

}  // namespace

StreamMemory::StreamMemory(int device, size_t bytes, Lifetime lifetime, cudaStream_t stream)
    : device_(device), first_stream_(stream) {
  free_retired();
  const OutsideCapture outside;
  const Pool& pool = pool_of(device);
  const auto allocate_on = [&](cudaStream_t on) {
    check(cudaMallocFromPoolAsync(&data_, bytes, pool.memory, on), "allocating a plan's memory");
  };
  if (lifetime == Lifetime::one_call) {
    allocate_on(stream);
    return;
  }

  const bool capturing = is_capturing(stream);
  block_.reset(new Block{device}, retire);
  check(cudaEventCreateWithFlags(&block_->last_use, cudaEventDisableTiming), "creating an event");
  cudaStream_t on = capturing ? pool.aside : stream;
  allocate_on(on);
  block_->memory = data_;
  if (capturing) check(cudaMemsetAsync(data_, 0, bytes, on), "clearing a plan's memory");
  release(on);
}

StreamMemory::~StreamMemory() {
  try {
    if (block_) {
      block_.reset();
      free_retired();
    } else {
      const OnDevice current(device_);
      const OutsideCapture outside;
      cudaFreeAsync(data_, first_stream_);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // The runtime has shut down, and has taken the memory with it.
  }
}

void StreamMemory::acquire(cudaStream_t stream) {
  if (!block_) return;
  if (!is_capturing(stream)) {
    check(cudaStreamWaitEvent(stream, block_->last_use, 0), "waiting for the plan");
    return;
  }
  const OutsideCapture outside;
  check(cudaEventSynchronize(block_->last_use), "waiting for the plan");
  share_with_graph(block_, stream);
  in_a_graph_ = true;
}

void StreamMemory::release(cudaStream_t stream) {
  if (!block_ || is_capturing(stream)) return;
  check(cudaEventRecord(block_->last_use, stream), "recording an event");
}

}  // namespace trunkline::cuda
