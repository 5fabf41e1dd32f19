// What each warp of the main kernel does, from start to end.
#pragma once

#include "cuda/pipeline/kv_loader.cuh"
#include "cuda/pipeline/mma_loop.cuh"
#include "cuda/pipeline/task_loader.cuh"

namespace trunkline::cuda {

template <class T, class Config>
TL_DEVICE void do_loads(const typename Config::Params& params, Shared<Config>& shared, Range items,
                        int warp) {
  if (warp == kMaxKvLoaders) {
    TaskLoader<T, Config>(params, shared).run(items);
  } else if (warp < count_kv_loaders<Config>(params)) {
    if (Config::kMultipliesFp8 || params.job.problem.shape.kv_dtype == DType::float8_e4m3) {
      KvLoader<T, Config, true>(params, shared, warp).run(items);
    } else {
      KvLoader<T, Config, false>(params, shared, warp).run(items);
    }
  }
  ptx::wait_for_copies();  // a thread's cp.async must not outlive it
}

/// Calls `attend(feed, thread)` for each part of each of the group's items, where `thread`
/// counts within the group.
template <class Config, class Attend>
TL_DEVICE void do_math(const typename Config::Params& params, Shared<Config>& shared,
                       int block_warp, Attend attend) {
  Feed<Config> feed(params, shared, block_warp / kGroupWarps - 1);
  while (feed.next_part())
    attend(feed, static_cast<uint32_t>(fresh_thread_index()) % kGroupThreads);
}

/// One part, where K and V are separate.
template <class T, class WideLoop, class Config>
TL_DEVICE void attend_separate(const typename Config::Params& params, Feed<Config>& feed,
                               uint32_t thread) {
  Accumulator<T, Config::kDim> state(feed.task().rows);
  const LaneDestinations to =
      feed.is_narrow() ? MmaLoop<T, Config, true>(params, feed, state, thread).run(params)
                       : WideLoop(params, feed, state, thread).run(params);
  state.store(params.job, to);
}

}  // namespace trunkline::cuda
