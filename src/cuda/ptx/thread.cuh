// Threads, warps and blocks.
//
// ptx/ is the only place that names hardware instructions. The tests' CUDA model implements these
// same headers in plain C++, so a new wrapper needs a twin there.
#pragma once

#include <cuda_runtime.h>

#include "core/portable.h"

#define TL_DEVICE __device__ __forceinline__
#define TL_OUTLINED __device__ __noinline__

namespace trunkline::ptx {

TL_DEVICE int thread_index() { return static_cast<int>(threadIdx.x); }
TL_DEVICE int block_index() { return static_cast<int>(blockIdx.x); }
TL_DEVICE int block_count() { return static_cast<int>(gridDim.x); }
TL_DEVICE int block_threads() { return static_cast<int>(blockDim.x); }

/// Fails the launch, and with it the context. Only for what no input can cause.
TL_DEVICE void trap() { __trap(); }

/// Returns what `total` was.
TL_DEVICE int32_t atomic_add(int32_t& total, int32_t value) { return atomicAdd(&total, value); }
TL_DEVICE void atomic_max(int32_t& largest, int32_t value) { atomicMax(&largest, value); }

/// From Hopper on: if `is_wanted`, adds each value atomically to its place at `totals`, which is
/// aligned to 16 bytes. It does not wait.
TL_DEVICE void add_to_global(float* totals, const float (&values)[4], bool is_wanted) {
  asm volatile(
      "{.reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::
          "l"(totals),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]), "r"(int{is_wanted})
      : "memory");
}

/// Aligned to 1024 bytes, provided that the kernel has no static shared memory.
TL_DEVICE void* dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char shared[];
  return shared;
}

TL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

TL_DEVICE void sync_block() { __syncthreads(); }

/// Also tells whether any thread voted.
TL_DEVICE bool sync_block_any(bool vote) { return __syncthreads_or(vote) != 0; }

/// A barrier among `threads` threads, in whole warps. `name` is from 1 to 15.
TL_DEVICE void sync_some(int name, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

// All 32 lanes take part in these. T has 4 or 8 bytes.
TL_DEVICE void sync_warp() { __syncwarp(); }
TL_DEVICE uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

template <class T>
TL_DEVICE T shuffle(T value, int from_lane) {
  return __shfl_sync(~0U, value, from_lane);
}

template <class T>
TL_DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(~0U, value, lane_mask);
}

/// The whole warpgroup gives registers back to the block, or waits to take more from it.
template <int kRegisters>
TL_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
TL_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// Before Hopper no kernel starts early, and these two have nothing to do.

/// Lets the next kernel on the stream start early, if it was launched to allow that.
TL_DEVICE void launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

/// In a kernel that started early, waits until the one before is complete and its writes visible.
TL_DEVICE void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

}  // namespace trunkline::ptx
