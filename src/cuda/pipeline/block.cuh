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
//   finish_reading()        what must come between ldmatrix and the release of its stage
#pragma once

#include "cuda/pipeline/geometry.cuh"
#include "cuda/ptx/barrier.cuh"

namespace trunkline::cuda {

constexpr int kBothGroups = 2;  // as an item's owner; 0 and 1 name one group
constexpr int kMaxKvLoaders = kGroupWarps - 1;

struct BlockParams {
  Job job;
  Divisor page_size;
  Divisor group;
  int k_columns;    ///< to load, of `problem.k`
  bool kv_aligned;  ///< every row starts at a multiple of 16 bytes
  bool q_aligned;
};

/// An item, as a math group needs it.
struct Task {
  Range tokens;  ///< empty when there are no more
  int32_t first_stage;
  int32_t owner;
  bool narrow;
  Chunking chunking;
  RowTask rows[kGroupRows];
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
  typename Config::Relay relay;
  Task tasks[Config::kMathGroups];
  Channel<Config> k_channel;
  Channel<Config> v_channel;
  ptx::Barrier task_full[Config::kMathGroups];
  ptx::Barrier task_empty[Config::kMathGroups];
  Stage stages[Config::kMaxStages];  ///< last, since a launch may have room for only some

  static constexpr int bytes(int stage_count) {
    return sizeof(Shared) - (Config::kMaxStages - stage_count) * sizeof(Stage);
  }

  TL_DEVICE void init_barriers(int thread) {
    if (thread < Config::kMaxStages) {
      k_channel.init(thread);
      v_channel.init(thread);
    }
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
  const Range items{begin[0], begin[1]};
  return job.q_is_short() ? Range{} : items;
}

/// Calls `visit(item, owner, first_stage)` on each of `items`. All loading warps walk the items
/// through this, so they agree on who takes each and where its tiles lie.
template <class Config, class Visit>
TL_DEVICE void for_each_item(const typename Config::Params& params, Range items, Visit visit) {
  int turn = 0;
  uint32_t stage = 0;
  for (int32_t i = items.begin; i < items.end; ++i) {
    const WorkItem item = params.job.work.items[i];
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
