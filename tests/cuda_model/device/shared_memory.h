// A block's shared memory, and what the async proxy may see of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "device/fault.h"

namespace trunkline::cuda_model {

constexpr uint32_t kChunkBytes = 16;

/// The 128-byte swizzle is a function of the address: bits 7-9 flip bits 4-6.
constexpr uint32_t swizzled(uint32_t address) { return address ^ (address >> 3 & 0x70); }

class SharedMemory {
 public:
  /// Counts the cp.async copies that have landed, and the rows that ldmatrix has read.
  using Time = uint32_t;

  SharedMemory(size_t bytes, int threads);
  SharedMemory(const SharedMemory&) = delete;
  ~SharedMemory();

  /// Readies it for a new block.
  void reset();

  std::byte* data() const { return data_; }
  uint32_t address_of(const void* pointer) const;

  /// Faults, in the name of `user`, unless the bytes are in range and aligned.
  std::byte* at(uint32_t address, size_t bytes, uint32_t alignment, const char* user) const {
    const size_t offset = address - kBase;
    if (offset + bytes > bytes_) {
      fault(user, " touches ", bytes, " bytes at offset ", static_cast<int32_t>(offset),
            " of shared memory, which has ", bytes_);
    }
    if (address % alignment != 0) {
      fault(user, " needs alignment to ", alignment, " bytes, but has shared offset ", offset);
    }
    return data_ + offset;
  }

  std::byte* at(const void* pointer, size_t bytes, uint32_t alignment, const char* user) const {
    return at(address_of(pointer), bytes, alignment, user);
  }

  void note_cp_async(const std::byte* chunk, int writer) { write_of(chunk) = {++now_, writer}; }
  void note_tensor_copy(const std::byte* chunk) { write_of(chunk) = {}; }
  void note_ldmatrix(const std::byte* chunk, int reader) {
    reads_[(chunk - data_) / kChunkBytes] = {++now_, reader};
  }
  void note_fence(int thread) { fences_[thread] = now_; }
  Time last_fence(int thread) const { return fences_[thread]; }

  /// A chunk as wgmma reads it. If cp.async wrote it, the writer or the reader must have fenced.
  const std::byte* through_async_proxy(uint32_t address, Time reader_fence) {
    const std::byte* chunk = at(address, kChunkBytes, kChunkBytes, "wgmma");
    const Access& write = write_of(chunk);
    if (write.time > reader_fence && write.time > fences_[write.thread]) {
      fault("wgmma reads shared offset ", chunk - data_, " with no fence_async_proxy since thread ",
            write.thread, "'s cp.async landed there");
    }
    return chunk;
  }

  /// TMA may overwrite what ldmatrix has read only once the reader has fenced.
  void check_overwrite(const std::byte* first, size_t bytes) const {
    for (size_t offset = first - data_, end = offset + bytes; offset < end; offset += kChunkBytes) {
      const Access& read = reads_[offset / kChunkBytes];
      if (read.time > fences_[read.thread]) {
        fault("TMA writes shared offset ", offset, " with no fence_async_proxy since thread ",
              read.thread, "'s ldmatrix read there");
      }
    }
  }

 private:
  // The system keeps the first KB of the shared window.
  static constexpr uint32_t kBase = 1024;

  struct Access {
    Time time = 0;
    int thread = 0;
  };

  Access& write_of(const std::byte* chunk) { return writes_[(chunk - data_) / kChunkBytes]; }

  std::byte* data_;
  size_t bytes_;
  Time now_ = 0;
  std::vector<Access> writes_;  // per chunk
  std::vector<Access> reads_;   // per chunk
  std::vector<Time> fences_;    // per thread
};

}  // namespace trunkline::cuda_model
