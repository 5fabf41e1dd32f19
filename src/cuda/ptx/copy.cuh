// Asynchronous copies from global to shared memory.
#pragma once

#include <cuda.h>

#include "cuda/ptx/barrier.cuh"

namespace trunkline::ptx {

/// cp.async of 16 bytes, both ends aligned to 16. Unless `read`, it writes zeros and reads nothing.
TL_DEVICE void copy_16_bytes(void* shared, const void* global, bool read) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(read ? 16 : 0)
               : "memory");
}

/// Likewise for 4 bytes. All that is said of `copy_16_bytes` below holds for it too.
TL_DEVICE void copy_4_bytes(void* shared, const void* global, bool read) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(shared)),
               "l"(global), "r"(read ? 4 : 0)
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

/// Lines that will not be read again are the first that the L2 cache drops.
enum class Reuse : std::uint8_t { likely, none };

/// TMA: copies the box at `corner` (innermost axis first), with zeros for whatever lies out of
/// bounds, and counts the whole box's bytes on `barrier`.
TL_DEVICE void copy_box(void* shared, const CUtensorMap& map, const int32_t (&corner)[4],
                        Barrier& barrier, Reuse reuse = Reuse::likely) {
  uint64_t normal;
  uint64_t first;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(normal));
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(first));
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(corner[0]), "r"(corner[1]), "r"(corner[2]), "r"(corner[3]),
      "r"(shared_address(&barrier)), "l"(reuse == Reuse::none ? first : normal)
      : "memory");
}

TL_DEVICE void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

}  // namespace trunkline::ptx
