// The roles in a block of the main kernel, and the shared memory through which they talk.
// docs/kernels.md derives it.
//
//   warps 0-2    load tiles of K and V into the stages, by turns
//   warp 3       hands items to the math groups: their rows, and Q
//   the rest     one or two math groups of four warps
//
// An item with many rows takes both groups, on the same tiles. Smaller items go to each in turn,
// so that one's start and finish hide behind the other's loop. The stages never drain between
// items, so a short item pays for no pipeline start.
//
// The pieces take a `Config`: a geometry, from geometry.cuh, with what else differs between GPUs.
//   Params                  the kernel's argument: `BlockParams` or more
//   Boxes                   what loads strips in one piece; see kv_loader.cuh
//   stages(params)          a multiple of 2 or of 3
//   finish_reading()        what must come between a warp's own use of a stage and passing it on
#pragma once

#include "cuda/pipeline/geometry.cuh"
#include "cuda/ptx/barrier.cuh"

namespace trunkline::cuda {

constexpr int kBothGroups = 2;  // as an item's owner; 0 and 1 name one group
constexpr int kMaxKvLoaders = kGroupWarps - 1;

// The names for `ptx::sync_some`.
constexpr int kFirstGroupBarrier = 1;                      // one for each math group
constexpr int kFirstPairBarrier = kFirstGroupBarrier + 2;  // one for warp i of both groups
constexpr int kLoadersBarrier = kFirstPairBarrier + kGroupWarps;

/// Loaders see every array as 16-bit columns, so for FP8 `job` has half the strides.
struct BlockParams {
  Job job;
  Divisor page_size;
  Divisor group;
  Divisor repeats;
  int k_columns;  ///< to load, of `problem.k`
  int v_columns;
  int q_columns;
  int qv_columns;
  bool kv_aligned;  ///< every row starts at a multiple of 16 bytes
  bool q_aligned;
};

/// An item, as a math group needs it.
struct Task {
  Range tokens;  ///< empty when there are no more
  std::uint8_t first_stage;
  std::uint8_t owner;
  bool narrow;
  bool has_whole_strips;  ///< no page ends within a strip
  Chunking chunking;
  GroupRows rows;
};

/// One half of the stages: K or V.
template <class Config>
struct Channel {
  /// By owner, since a barrier tells only two phases apart, and a group must be able to sit out any
  /// number of the other's tiles.
  ptx::Barrier full[kBothGroups + 1][Config::kMaxStages];
  ptx::Barrier empty[Config::kMaxStages];

  TL_DEVICE void init(int stage) {
    for (auto& by_stage : full) ptx::init(by_stage[stage], 1);
    ptx::init(empty[stage], Config::kMathGroups * kGroupWarps);
  }
};

template <class Config>
struct Shared {
  struct Stage {
    typename Config::KTile k;
    typename Config::VTile v;
  };

  typename Config::Queries queries;
  Task tasks[Config::kMathGroups];
  Channel<Config> k_channel;
  Channel<Config> v_channel;
  ptx::Barrier task_full[Config::kMathGroups];
  ptx::Barrier task_empty[Config::kMathGroups];
  ptx::Barrier landed[kMaxKvLoaders][2];  ///< FP8 that a loader has yet to convert, by `Half`
  int32_t ticket;                         ///< the block's latest from the queue
  typename Config::Relay relay;
  Stage stages[Config::kMaxStages];  ///< last, since a launch may have room for only some

  static constexpr int bytes(int stage_count) {
    return sizeof(Shared) - (Config::kMaxStages - stage_count) * sizeof(Stage);
  }

  TL_DEVICE void init_barriers(int thread) {
    if (thread < Config::kMaxStages) {
      k_channel.init(thread);
      v_channel.init(thread);
    }
    if (thread < 2 * kMaxKvLoaders) ptx::init(landed[thread / 2][thread % 2], 1);
    relay.init(thread);
    if (thread < Config::kMathGroups) {
      ptx::init(task_full[thread], 1);
      ptx::init(task_empty[thread], kGroupWarps);
    }
  }
};

/// The items of this block's share.
TL_DEVICE Range own_items(const Job& job) {
  const int32_t* begin = job.work.share_begin + ptx::block_index();
  return {begin[0], begin[1]};
}

TL_DEVICE bool has_work(const Job& job, Range share) {
  const bool has_queue = job.work.tally->queued > 0;
  return !job.q_is_short() && (has_queue || !share.empty());
}

template <class Config>
TL_DEVICE int count_kv_loaders(const typename Config::Params& params) {
  return Config::stages(params) % kMaxKvLoaders == 0 ? kMaxKvLoaders : 2;
}

/// For all loading warps together. They meet first, so that the block takes an item as late as it
/// can: when it has asked for all of the one before.
template <class Config>
TL_DEVICE Range take_from_queue(const typename Config::Params& params, Shared<Config>& shared) {
  const int threads = (count_kv_loaders<Config>(params) + 1) * kWarpSize;
  Tally& tally = *params.job.work.tally;
  const Range queue{tally.items - tally.queued, tally.items};
  if (queue.empty()) return {};
  ptx::sync_warp();
  ptx::sync_some(kLoadersBarrier, threads);
  if (ptx::thread_index() == 0) shared.ticket = ptx::atomic_add(tally.taken, 1);
  ptx::sync_warp();
  ptx::sync_some(kLoadersBarrier, threads);
  const int32_t item = queue.begin + ptx::shuffle(shared.ticket, 0);
  return queue.intersect({item, item + 1});
}

/// Calls `visit(item, owner, first_stage)` on each of `items`, and on those that the block then
/// takes from the queue. All loading warps walk the items through this, so they agree on who takes
/// each and where its tiles lie.
template <class Config, class Visit>
TL_DEVICE void for_each_item(const typename Config::Params& params, Shared<Config>& shared,
                             Range items, Visit visit) {
  int turn = 0;
  uint32_t stage = 0;
  for (;; ++items.begin) {
    if (items.empty()) items = take_from_queue(params, shared);
    if (items.empty()) return;
    const WorkItem item = params.job.work.items[items.begin];
    const bool takes_both = Config::takes_both(item);
    visit(item, takes_both ? kBothGroups : turn, static_cast<int>(stage));
    if (!takes_both) turn ^= Config::kMathGroups - 1;
    const uint32_t tokens = item.tokens.end - Config::origin(item.tokens, item.chunking);
    stage += item.narrow ? ceil_div(tokens, Config::tile_tokens(true))
                         : ceil_div(tokens, Config::tile_tokens(false));
    stage %= Config::stages(params);
  }
}

}  // namespace trunkline::cuda
