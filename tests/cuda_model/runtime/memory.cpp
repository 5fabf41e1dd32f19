#include "runtime/memory.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <map>

#include "runtime/graph.h"

struct CUmemPoolHandle_st {
  int device;
};

namespace trunkline::cuda_model {
namespace {

// Never destroyed, since static objects may free device memory as the program exits.
auto& allocations = *new std::map<uintptr_t, Allocation*>;
auto& pools = *new std::deque<CUmemPoolHandle_st>;

}  // namespace

/// A range of addresses, which may be used only while it is mapped. A graph's keeps its addresses
/// from one launch to the next.
class Allocation : public std::enable_shared_from_this<Allocation> {
 public:
  Allocation(size_t bytes, int device, bool of_a_graph)
      : bytes(bytes), device(device), of_a_graph(of_a_graph) {
    constexpr size_t kAlignment = 256;
    if (bytes > Machine::kMemoryBytes || posix_memalign(&data, kAlignment, bytes) != 0) {
      refuse(cudaErrorMemoryAllocation, "out of memory for ", bytes, " bytes");
    }
    allocations[reinterpret_cast<uintptr_t>(data)] = this;
    ++counted.allocations;
    counted.allocated_bytes += bytes;
  }

  Allocation(const Allocation&) = delete;

  ~Allocation() {
    allocations.erase(reinterpret_cast<uintptr_t>(data));
    std::free(data);
  }

  /// Null for the host's memory.
  static Allocation* holding(const void* pointer) {
    const auto address = reinterpret_cast<uintptr_t>(pointer);
    const auto next = allocations.upper_bound(address);
    if (next == allocations.begin()) return nullptr;
    const auto [start, allocation] = *std::prev(next);
    return address - start < allocation->bytes ? allocation : nullptr;
  }

  static std::shared_ptr<Allocation> starting_at(const void* pointer) {
    Allocation* found = holding(pointer);
    if (found == nullptr || found->data != pointer) {
      refuse(cudaErrorInvalidValue, "freeing ", pointer, ", which is not allocated");
    }
    return found->shared_from_this();
  }

  bool is_mapped() const { return self_ != nullptr; }

  void map() {
    if (is_mapped()) {
      refuse(cudaErrorInvalidValue, "the graph's last launch left memory that is not yet freed");
    }
    std::memset(data, kPoison, bytes);
    self_ = shared_from_this();
  }

  void unmap() {
    if (!is_mapped()) refuse(cudaErrorInvalidValue, "freeing ", data, ", which is not allocated");
    self_.reset();
  }

  void* data = nullptr;
  const size_t bytes;
  const int device;
  const bool of_a_graph;

 private:
  std::shared_ptr<Allocation> self_;
};

Uses::Uses(std::span<const void* const> pointers, int device) {
  for (const void* pointer : pointers) {
    const Allocation* allocation = Allocation::holding(pointer);
    if (allocation == nullptr) continue;
    if (allocation->device != device) {
      refuse(cudaErrorIllegalAddress, "CUDA model: work on device ", device,
             " is given memory of device ", allocation->device);
    }
    allocations_.push_back(allocation->weak_from_this());
  }
}

void Uses::require_mapped() const {
  for (const auto& each : allocations_) {
    if (const auto allocation = each.lock(); !allocation || !allocation->is_mapped()) {
      refuse(cudaErrorIllegalAddress, "CUDA model: work runs on memory that is not allocated");
    }
  }
}

int live_allocations() {
  const std::lock_guard lock(runtime_mutex());
  return static_cast<int>(allocations.size());
}

namespace {

/// Whether the range lies on a device. Refuses one that runs past the end of its allocation.
bool is_on_a_device(const void* start, size_t bytes) {
  const Allocation* allocation = Allocation::holding(start);
  if (allocation == nullptr) return false;
  const size_t offset = static_cast<const char*>(start) - static_cast<char*>(allocation->data);
  if (bytes > allocation->bytes - offset) {
    refuse(cudaErrorInvalidValue, bytes, " bytes from offset ", offset,
           " do not fit an allocation of ", allocation->bytes);
  }
  return true;
}

void submit(Queue& queue, const std::array<const void*, 2>& pointers, std::function<void()> work) {
  queue.submit({[uses = Uses(pointers, queue.device), work = std::move(work)] {
    uses.require_mapped();
    work();
  }});
}

}  // namespace
}  // namespace trunkline::cuda_model

using namespace trunkline::cuda_model;

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  *pointer = nullptr;
  return api_call([&] {
    require_safe("cudaMalloc");
    if (bytes == 0) return;
    const auto allocation = std::make_shared<Allocation>(bytes, use_current_device(), false);
    allocation->map();
    *pointer = allocation->data;
  });
}

cudaError_t cudaFree(void* pointer) {
  return api_call([&] {
    require_safe("cudaFree");
    if (pointer == nullptr) return;
    const auto allocation = Allocation::starting_at(pointer);
    wait_for_device(allocation->device);
    allocation->unmap();
  });
}

cudaError_t cudaMemPoolCreate(cudaMemPool_t* pool, const cudaMemPoolProps* properties) {
  return api_call([&] {
    require_safe("cudaMemPoolCreate");
    const auto [type, device] = properties->location;
    require_device(device);
    if (properties->allocType != cudaMemAllocationTypePinned || type != cudaMemLocationTypeDevice) {
      refuse(cudaErrorInvalidValue, "a pool needs pinned memory on a device");
    }
    *pool = &pools.emplace_back(CUmemPoolHandle_st{device});
  });
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr, void*) { return cudaSuccess; }

cudaError_t cudaMallocFromPoolAsync(void** pointer, size_t bytes, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  *pointer = nullptr;
  return api_call([&] {
    Queue& queue = Queue::of(stream);
    if (!queue.capture) require_safe("cudaMallocFromPoolAsync");
    if (pool == nullptr) refuse(cudaErrorInvalidValue, "the pool is null");
    if (bytes == 0) return;
    const auto allocation =
        std::make_shared<Allocation>(bytes, pool->device, queue.capture != nullptr);
    queue.submit({[allocation] { allocation->map(); }});
    *pointer = allocation->data;
  });
}

cudaError_t cudaFreeAsync(void* pointer, cudaStream_t stream) {
  return api_call([&] {
    Queue& queue = Queue::of(stream);
    if (!queue.capture) require_safe("cudaFreeAsync");
    if (pointer == nullptr) return;
    const auto allocation = Allocation::starting_at(pointer);
    if (queue.capture && !allocation->of_a_graph) {
      refuse(cudaErrorInvalidValue, "a graph can free only what a graph has allocated");
    }
    queue.submit({[allocation] { allocation->unmap(); }});
  });
}

// The host's memory is pageable: it is read before the call returns, or written and waited for.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return api_call([&] {
    Queue& queue = Queue::of(stream);
    if (bytes == 0) return;
    const bool to_device = is_on_a_device(to, bytes);
    const bool from_device = is_on_a_device(from, bytes);
    if (!to_device || !from_device) require_not_capturing("a copy of the host's memory", queue);
    if (to_device && !from_device) {
      const auto* first = static_cast<const std::byte*>(from);
      submit(queue, {to}, [to, staged = std::vector(first, first + bytes)] {
        std::memcpy(to, staged.data(), staged.size());
      });
      return;
    }
    submit(queue, {to, from}, [=] { std::memcpy(to, from, bytes); });
    if (!to_device) wait_for(queue.progress());
  });
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  return api_call([&] {
    if (bytes == 0) return;
    if (!is_on_a_device(to, bytes)) refuse(cudaErrorInvalidValue, to, " is not on a device");
    submit(Queue::of(stream), {to}, [=] { std::memset(to, value, bytes); });
  });
}
