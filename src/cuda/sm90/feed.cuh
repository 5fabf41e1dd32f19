// A math warpgroup's end of the pipeline: it waits for tasks and tiles, and gives them back.
#pragma once

#include "cuda/sm90/block.cuh"

namespace trunkline::cuda::sm90 {

/// A tile of the current item, and the stage that it comes in.
struct KvSlot {
  int32_t position;
  int stage;
  uint32_t parity;
  bool gathered;  ///< some of it may not have come by TMA
};

template <int kDim>
class Feed {
 public:
  using KvTile = typename Shared<kDim>::KvTile;

  TL_DEVICE Feed(const Params& params, Shared<kDim>& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  /// The task and q stay valid until `release_task`. False when there are no more.
  TL_DEVICE bool next_task() {
    ptx::wait(shared_.task_full[group_], flip(kTaskBit));
    // Through a shuffle, so that the compiler knows that every lane takes the same branches.
    tokens_ = {ptx::shuffle(task().tokens.begin, 0), ptx::shuffle(task().tokens.end, 0)};
    if (tokens_.empty()) return false;
    position_ = plan::tile_origin(tokens_);
    stage_ = ptx::shuffle(task().first_stage, 0);
    owner_ = ptx::shuffle(task().owner, 0);
    return true;
  }

  TL_DEVICE const Task& task() const { return shared_.tasks[group_]; }
  TL_DEVICE typename Shared<kDim>::QTile& q() const { return shared_.q[group_]; }
  TL_DEVICE void release_task() const { release(shared_.task_empty[group_], 1); }

  TL_DEVICE bool has_tile() const { return position_ < tokens_.end; }

  TL_DEVICE KvSlot next_tile(int tokens) {
    const bool inside = tokens_.covers({position_, position_ + tokens});
    const KvSlot slot{position_, stage_, flip(owner_ * kStages + stage_),
                      !(inside && params_.only_edges_gathered)};
    position_ += tokens;
    stage_ = stage_ + 1 == kStages ? 0 : stage_ + 1;
    return slot;
  }

  TL_DEVICE KvTile& wait_for_k(const KvSlot& slot) const {
    ptx::wait(shared_.k_channel.full[owner_][slot.stage], slot.parity);
    return shared_.k[slot.stage];
  }

  TL_DEVICE KvTile& wait_for_v(const KvSlot& slot) const {
    ptx::wait(shared_.v_channel.full[owner_][slot.stage], slot.parity);
    return shared_.v[slot.stage];
  }

  TL_DEVICE void release_k(const KvSlot& slot) const { release(shared_.k_channel, slot); }
  TL_DEVICE void release_v(const KvSlot& slot) const { release(shared_.v_channel, slot); }

 private:
  static constexpr int kStages = Shared<kDim>::kStages;
  static constexpr int kTaskBit = 31;

  /// Returns the parity to wait for on a barrier, and notes that its next phase has the other.
  TL_DEVICE uint32_t flip(int bit) {
    const uint32_t parity = parities_ >> bit & 1;
    parities_ ^= 1U << bit;
    return parity;
  }

  /// A group that has a tile to itself arrives for the other as well.
  TL_DEVICE void release(Channel<kStages>& channel, const KvSlot& slot) const {
    release(channel.empty[slot.stage], owner_ == kBothGroups ? 1 : kMathGroups);
  }

  TL_DEVICE static void release(ptx::Barrier& barrier, uint32_t count) {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::arrive(barrier, count);
  }

  const Params& params_;
  Shared<kDim>& shared_;
  int group_;
  uint32_t parities_ = 0;
  Range tokens_;
  int32_t position_ = 0;
  int stage_ = 0;
  int owner_ = 0;
};

}  // namespace trunkline::cuda::sm90
