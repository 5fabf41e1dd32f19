// Barriers in shared memory (mbarrier) and proxy fences.
#pragma once

#include <cuda/ptx>

#include "cuda/ptx/thread.cuh"

namespace trunkline::ptx {

/// A phase completes when all its arrivals and all the bytes that it expects have come.
struct Barrier {
  uint64_t word;
};

TL_DEVICE void init(Barrier& barrier, uint32_t arrivals) {
  ::cuda::ptx::mbarrier_init(&barrier.word, arrivals);
}

/// Releases this thread's earlier accesses to whoever waits for the phase.
TL_DEVICE void arrive(Barrier& barrier) { ::cuda::ptx::mbarrier_arrive(&barrier.word); }

/// One arrival, which also makes the phase wait for `bytes` more from tensor copies.
TL_DEVICE void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  ::cuda::ptx::mbarrier_arrive_expect_tx(::cuda::ptx::sem_release, ::cuda::ptx::scope_cta,
                                         ::cuda::ptx::space_shared, &barrier.word, bytes);
}

/// Returns once the current phase's parity differs from `parity`. So on a fresh barrier, 1 passes.
TL_DEVICE void wait(Barrier& barrier, uint32_t parity) {
#if __CUDA_ARCH__ >= 900
  while (!::cuda::ptx::mbarrier_try_wait_parity(&barrier.word, parity)) {
  }
#else
  // This test never suspends, so without a pause it would take issue slots from working warps.
  while (!::cuda::ptx::mbarrier_test_wait_parity(&barrier.word, parity)) __nanosleep(20);
#endif
}

/// TMA and wgmma reach shared memory through the async proxy. They see plain stores, cp.async and
/// barrier initialisation only after this fence, and only it keeps their writes behind plain reads.
TL_DEVICE void fence_async_proxy() { ::cuda::ptx::fence_proxy_async(::cuda::ptx::space_shared); }

}  // namespace trunkline::ptx
