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

/// Calls `attend(feed, rows, thread)` for each part of each of the group's items, where `thread`
/// counts within the group.
template <class Config, class Attend>
TL_DEVICE void do_math(const typename Config::Params& params, Shared<Config>& shared,
                       int block_warp, Attend attend) {
  Feed<Config> feed(params, shared, block_warp / kGroupWarps - 1);
  while (feed.next_part()) {
    const uint32_t thread = static_cast<uint32_t>(fresh_thread_index()) % kGroupThreads;
    const uint32_t row = thread / kWarpSize * kWarpRows + thread % kWarpSize / 4;
    const Task& task = feed.task();
    attend(feed,
           LaneRows{task.rows[row].for_part(feed.part(), task.chunking),
                    task.rows[row + 8].for_part(feed.part(), task.chunking)},
           thread);
  }
}

/// One part, where K and V are separate.
template <class T, class WideLoop, class Config>
TL_DEVICE void attend_separate(const typename Config::Params& params, Feed<Config>& feed,
                               const LaneRows& rows, uint32_t thread) {
  Accumulator<T, Config::kDim> state(rows);
  if (feed.is_narrow()) {
    MmaLoop<T, Config, true>(params, feed, state, thread).run(params);
  } else {
    WideLoop(params, feed, state, thread).run(params);
  }
  state.store(params.job);
}

}  // namespace trunkline::cuda
