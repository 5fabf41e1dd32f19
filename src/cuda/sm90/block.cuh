// The roles in a block, and the shared memory through which they talk. docs/kernels.md derives it.
//
//   warps 0-2    one per stage: load tiles of K and V into it, by turns
//   warp 3       hands items to the math warpgroups: their rows, and Q
//   warps 4-11   two math warpgroups
//
// An item of over 64 rows takes both warpgroups, on the same tiles. Smaller items go to each in
// turn, so that one's start and finish hide behind the other's loop. The stages never drain between
// items, so a short item pays for no pipeline start.
#pragma once

#include <cuda.h>

#include "cuda/fragment.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/sm90/tile.cuh"
#include "plan/cost_model.h"

namespace trunkline::cuda::sm90 {

constexpr int kGroupWarps = 4;
constexpr int kGroupThreads = kGroupWarps * kWarpSize;
constexpr int kGroupRows = kGroupWarps * kWarpRows;
constexpr int kMathGroups = 2;
constexpr int kBlockThreads = (1 + kMathGroups) * kGroupThreads;
constexpr int kBothGroups = kMathGroups;  // as an item's owner; 0 and 1 name one group

/// The tokens in one TMA box. A stage is filled a strip of this many rows at a time.
constexpr int kStripRows = plan::kTileAlignment;

/// A stage's rows are one head's tokens for a wide item. For a narrow one, each warp has a quarter
/// of them, for its own head.
TL_INLINE constexpr int stage_rows(int dim) { return dim <= 128 ? 128 : 64; }

TL_INLINE constexpr int tile_tokens(int dim, bool narrow) {
  return narrow ? stage_rows(dim) / kGroupWarps : stage_rows(dim);
}

struct Params {
  CUtensorMap k_map;
  CUtensorMap v_map;
  Job job;
  bool has_maps;
  bool only_edges_gathered;  ///< TMA can load every strip that lies wholly inside an item
  bool kv_aligned;           ///< every row starts at a multiple of 16 bytes
  bool q_aligned;
};

/// An item, as a math warpgroup needs it.
struct Task {
  Range tokens;  ///< empty when there are no more
  int32_t first_stage;
  int32_t owner;
  int32_t spare_states;
  bool narrow;
  RowTask rows[kGroupRows];
};

/// One half of the stages: K or V.
template <int kStages>
struct Channel {
  /// By owner, since a barrier tells only two phases apart, and a group must be able to sit out any
  /// number of the other's tiles.
  ptx::Barrier full[kMathGroups + 1][kStages];
  ptx::Barrier empty[kStages];

  TL_DEVICE void init(int stage) {
    for (auto& by_stage : full) ptx::init(by_stage[stage], 1);
    ptx::init(empty[stage], kMathGroups * kGroupWarps);
  }
};

template <int kDim>
struct Shared {
  static constexpr int kRows = stage_rows(kDim);
  static constexpr int kStages = kDim <= 192 ? 3 : 2;
  using KvTile = Tile<kRows, kDim>;
  using QTile = Tile<kGroupRows, kDim>;

  KvTile k[kStages];
  KvTile v[kStages];
  QTile q[kMathGroups];
  Task tasks[kMathGroups];
  Channel<kStages> k_channel;
  Channel<kStages> v_channel;
  ptx::Barrier task_full[kMathGroups];
  ptx::Barrier task_empty[kMathGroups];

  TL_DEVICE void init_barriers(int thread) {
    if (thread < kStages) {
      k_channel.init(thread);
      v_channel.init(thread);
    }
    if (thread < kMathGroups) {
      ptx::init(task_full[thread], 1);
      ptx::init(task_empty[thread], kGroupWarps);
    }
  }
};

/// Calls `visit(item, owner, first_stage)` on the block's items. All loading warps walk the items
/// through this, so they agree on who takes each and where its tiles lie.
template <int kDim, class Visit>
TL_DEVICE void for_each_item(const Work& work, Visit visit) {
  const int32_t end = work.share_begin[ptx::block_index() + 1];
  int turn = 0;
  int stage = 0;
  for (int32_t i = work.share_begin[ptx::block_index()]; i < end; ++i) {
    const WorkItem item = work.items[i];
    const bool takes_both = item.rows.size() > kGroupRows;
    visit(item, takes_both ? kBothGroups : turn, stage);
    if (!takes_both) turn ^= 1;
    const int tiles = item.narrow ? plan::count_tiles(item.tokens, tile_tokens(kDim, true))
                                  : plan::count_tiles(item.tokens, tile_tokens(kDim, false));
    stage = (stage + tiles) % Shared<kDim>::kStages;
  }
}

}  // namespace trunkline::cuda::sm90
