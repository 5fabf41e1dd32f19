// What the parts of the runtime's stand-in share.
#pragma once

#include <cuda_runtime.h>

#include <mutex>
#include <string>

#include "cuda_model/control.h"
#include "device/fault.h"

namespace trunkline::cuda_model {

struct Refusal {
  cudaError_t error;
  std::string message;
};

template <class... Parts>
[[noreturn]] void refuse(cudaError_t error, Parts... parts) {
  throw Refusal{error, text(parts...)};
}

/// Makes the refusal this thread's last error, and returns its code.
cudaError_t report(const Refusal& refusal);

/// Guards all of the model's state, so only one host thread at a time runs a kernel.
std::recursive_mutex& runtime_mutex();

/// Runs the body of an API function, which fails by calling `refuse`.
template <class Body>
cudaError_t api_call(Body body) {
  const std::lock_guard lock(runtime_mutex());
  try {
    body();
  } catch (const Refusal& refusal) {
    return report(refusal);
  }
  return cudaSuccess;
}

void require_device(int device);

/// This thread's device. Like most real calls, it gives the thread a context if it has none.
int use_current_device();

inline Counts counted;

}  // namespace trunkline::cuda_model
