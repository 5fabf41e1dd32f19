// A plan's memory on a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>

#include "cuda/lifetime.h"

namespace trunkline::cuda {

/// Used from one stream at a time, though not always the same one. It is freed, with no one
/// waiting, after its last use and after every graph that uses it is gone. Call it with its device
/// current.
class StreamMemory {
 public:
  /// If `stream` is capturing, memory for many calls starts as zeros, since it can be used before
  /// the graph has filled it.
  StreamMemory(int device, size_t bytes, Lifetime lifetime, cudaStream_t stream);
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;
  ~StreamMemory();

  /// These two bracket each use.
  void acquire(cudaStream_t stream);
  void release(cudaStream_t stream);

  std::byte* data() const { return static_cast<std::byte*>(data_); }
  bool is_in_a_graph() const { return in_a_graph_; }

  struct Block;

 private:
  int device_;
  cudaStream_t first_stream_;
  void* data_ = nullptr;
  std::shared_ptr<Block> block_;  // null for one call
  bool in_a_graph_ = false;
};

}  // namespace trunkline::cuda
