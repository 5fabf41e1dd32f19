// Asynchronous copies from global to shared memory.
#pragma once

#include <cuda.h>
#include <cuda/ptx>

#include "cuda/ptx/barrier.cuh"

namespace trunkline::ptx {

/// cp.async of 16 bytes, both ends aligned to 16. Unless `read`, it writes zeros and reads nothing.
TL_DEVICE void copy_16_bytes(void* shared, const void* global, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(read ? 16 : 0)
               : "memory");
}

/// Holds the barrier's current phase open until this thread's earlier `copy_16_bytes` have landed.
/// It does not count as one of the phase's arrivals.
TL_DEVICE void hold_for_copies(Barrier& barrier) {
  asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&barrier))
               : "memory");
}

/// Waits until this thread's `copy_16_bytes` have landed.
TL_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// TMA: copies the box at `corner` (innermost axis first), with zeros for whatever lies out of
/// bounds, and counts the whole box's bytes on `barrier`.
TL_DEVICE void copy_box(void* shared, const CUtensorMap& map, const int32_t (&corner)[4],
                        Barrier& barrier) {
  ::cuda::ptx::cp_async_bulk_tensor(::cuda::ptx::space_cluster, ::cuda::ptx::space_global, shared,
                                    &map, corner, &barrier.word);
}

TL_DEVICE void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace trunkline::ptx
