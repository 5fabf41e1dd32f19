// Brings a batch's arrays to the GPU, where they are on the host.
#pragma once

#include <optional>

#include "cuda/stream_memory.h"
#include "plan/requests.h"

namespace trunkline::cuda {

/// The host's arrays may change once it is made. It must live until their readers are launched.
class UploadedBatch {
 public:
  UploadedBatch(const plan::BatchArrays& batch, int32_t page_size, int device, cudaStream_t stream);

  const plan::BatchArrays& arrays() const { return arrays_; }

 private:
  plan::BatchArrays arrays_;
  std::optional<StreamMemory> memory_;
};

}  // namespace trunkline::cuda
