#include "device/shared_memory.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

#include "cuda/ptx/barrier.cuh"
#include "device/block.h"

namespace trunkline::cuda_model {

constexpr std::align_val_t kAlignment{1024};

// An allocation of the exact size lets AddressSanitizer check the kernel's plain accesses.
SharedMemory::SharedMemory(size_t bytes, int threads)
    : data_(static_cast<std::byte*>(operator new(bytes, kAlignment))),
      bytes_(bytes),
      writes_(bytes / kChunkBytes),
      reads_(bytes / kChunkBytes),
      fences_(threads) {}

void SharedMemory::reset() {
  std::memset(data_, kPoison, bytes_);
  if (std::exchange(now_, 0) == 0) return;
  std::ranges::fill(writes_, Access{});
  std::ranges::fill(reads_, Access{});
  std::ranges::fill(fences_, 0);
}

SharedMemory::~SharedMemory() { operator delete(data_, kAlignment); }

uint32_t SharedMemory::address_of(const void* pointer) const {
  const uintptr_t offset =
      reinterpret_cast<uintptr_t>(pointer) - reinterpret_cast<uintptr_t>(data_);
  if (offset > bytes_) fault("a pointer lies outside the ", bytes_, " bytes of shared memory");
  return kBase + static_cast<uint32_t>(offset);
}

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

using cuda_model::block;

void* dynamic_shared() { return block().shared.data(); }
uint32_t shared_address(const void* pointer) { return block().shared.address_of(pointer); }

void fence_async_proxy() {
  cuda_model::require_hopper_or_later("fence.proxy.async");
  block().shared.note_fence(thread_index());
}

}  // namespace trunkline::ptx
