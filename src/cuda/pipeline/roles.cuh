// What each warp of the main kernel does, from start to end.
#pragma once

#include "cuda/pipeline/kv_loader.cuh"
#include "cuda/pipeline/mma_loop.cuh"
#include "cuda/pipeline/task_loader.cuh"

namespace trunkline::cuda {

/// Through a shuffle, so that the compiler knows that all lanes agree.
TL_DEVICE int warp_index() { return ptx::shuffle(ptx::thread_index() / kWarpSize, 0); }

template <class Config>
TL_DEVICE void do_loads(const typename Config::Params& params, Shared<Config>& shared, Range items,
                        int warp) {
  if (warp < KvLoader<Config>::count(params)) {
    KvLoader<Config>(params, shared, warp).run(items);
  } else if (warp == kMaxKvLoaders) {
    TaskLoader<Config>(params, shared).run(items);
  }
  ptx::wait_for_copies();  // a thread's cp.async must not outlive it
}

template <class T, class Config, class WideLoop>
TL_DEVICE void do_math(const typename Config::Params& params, Shared<Config>& shared,
                       int block_warp) {
  Feed<Config> feed(params, shared, block_warp / kGroupWarps - 1);
  while (feed.next_part()) {
    const uint32_t thread = static_cast<uint32_t>(fresh_thread_index()) % kGroupThreads;
    const uint32_t row = thread / kWarpSize * kWarpRows + thread % kWarpSize / 4;
    const Task& task = feed.task();
    Accumulator<T, Config::kDim> state(task.rows[row].for_part(feed.part(), task.chunking),
                                       task.rows[row + 8].for_part(feed.part(), task.chunking));
    if (ptx::ballot(task.narrow) != 0) {
      MmaLoop<T, Config, true>(feed, state, thread).run(params);
    } else {
      WideLoop(feed, state, thread).run(params);
    }
    state.store(params.job);
  }
}

}  // namespace trunkline::cuda
