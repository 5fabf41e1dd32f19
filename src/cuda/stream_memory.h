// A plan's memory on a GPU.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <memory>

namespace trunkline::cuda {

/// Used from one stream at a time, though not always the same one. It is freed, with no one
/// waiting, after its last use and after every graph that uses it is gone. Call it with its device
/// current.
class StreamMemory {
 public:
  StreamMemory(int device, size_t bytes, cudaStream_t stream);
  StreamMemory(const StreamMemory&) = delete;
  StreamMemory& operator=(const StreamMemory&) = delete;
  ~StreamMemory();

  /// These two bracket each use.
  void acquire(cudaStream_t stream);
  void release(cudaStream_t stream);

  std::byte* data() const;
  size_t bytes() const { return bytes_; }
  bool is_in_a_graph() const { return in_a_graph_; }

  struct Block;

 private:
  std::shared_ptr<Block> block_;
  size_t bytes_;
  bool in_a_graph_ = false;
};

}  // namespace trunkline::cuda
