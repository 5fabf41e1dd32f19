// What the parts of the runtime's stand-in share.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstdint>
#include <string>

namespace trunkline::cuda_model {

/// Makes `error` this thread's last, with `message` for `cudaGetErrorString`, and returns it.
cudaError_t fail(cudaError_t error, std::string message);

/// Refuses a call that could synchronise while any stream captures, unless this thread has relaxed
/// its capture mode.
cudaError_t check_no_capture(const char* call);

/// The same for a call on `stream`, which must not be capturing in any mode.
cudaError_t check_no_capture(const char* call, cudaStream_t stream);

/// The same for allocating or freeing on `stream`, which may itself be capturing.
cudaError_t check_stream_ordered(const char* call, cudaStream_t stream);

/// Streams, events and pools have no state, so a handle is only a number that no other has.
template <class Handle>
Handle new_handle() {
  static std::atomic<uintptr_t> last = 0x1000;
  return reinterpret_cast<Handle>(++last);
}

}  // namespace trunkline::cuda_model
