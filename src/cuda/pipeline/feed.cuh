// A math group's end of the pipeline: it waits for tasks and tiles, and gives them back.
#pragma once

#include "cuda/pipeline/block.cuh"

namespace trunkline::cuda {

/// A tile of the current part, and the stage that it comes in.
struct KvSlot {
  int32_t position;
  int stage;
  uint32_t parity;
};

template <class Config>
class Feed {
 public:
  TL_DEVICE Feed(const typename Config::Params& params, Shared<Config>& shared, int group)
      : params_(params), shared_(shared), group_(group) {}

  /// Moves on to the next item, or to its next chunk. False when there are no more.
  /// The task and q stay valid until `finish_with_task`.
  TL_DEVICE bool next_part() {
    if (is_last_part_) ptx::wait(shared_.task_full[group_], flip(kTaskBit));
    // Through a shuffle, so that the compiler knows that every lane takes the same branches.
    Range rest{ptx::shuffle(task().tokens.begin, 0), ptx::shuffle(task().tokens.end, 0)};
    if (rest.empty()) return false;
    const auto chunking = static_cast<Chunking>(ptx::shuffle(static_cast<int>(task().chunking), 0));
    if (is_last_part_) {
      position_ = Config::origin(rest, chunking);
      stage_ = ptx::shuffle(int{task().first_stage}, 0);
      set(kSharedBit, ptx::shuffle(int{task().owner}, 0) == kBothGroups);
    } else {
      rest.begin = part_.end;
    }
    part_ = first_part(rest, chunking);
    is_last_part_ = part_.end == rest.end;
    return true;
  }

  TL_DEVICE Range part() const { return part_; }
  TL_DEVICE const Task& task() const { return shared_.tasks[group_]; }
  // Through a vote, for the same reason.
  TL_DEVICE bool is_narrow() const { return ptx::ballot(task().narrow) != 0; }

  TL_DEVICE int group() const { return group_; }
  TL_DEVICE typename Config::Queries& queries() const { return shared_.queries; }
  TL_DEVICE typename Config::Relay& relay() const { return shared_.relay; }
  TL_DEVICE uint32_t next_relay_parity() { return flip(kRelayBit); }

  TL_DEVICE LaneDestinations destinations() const {
    return task().rows.destinations(part_, task().chunking);
  }

  /// Once for each part, after its last use of q and of the rows.
  TL_DEVICE LaneDestinations finish_with_task() const {
    const LaneDestinations to = destinations();
    if (is_last_part_) release(shared_.task_empty[group_], 1);
    return to;
  }

  TL_DEVICE bool has_tile() const { return position_ < part_.end; }

  TL_DEVICE KvSlot next_tile(int tokens) {
    const KvSlot slot{position_, stage_, flip(owner() * Config::kMaxStages + stage_)};
    position_ += tokens;
    stage_ = stage_ + 1 == Config::stages(params_) ? 0 : stage_ + 1;
    return slot;
  }

  TL_DEVICE typename Config::KTile& wait_for_k(const KvSlot& slot) const {
    ptx::wait(shared_.k_channel.full[owner()][slot.stage], slot.parity);
    return shared_.stages[slot.stage].k;
  }

  TL_DEVICE typename Config::VTile& wait_for_v(const KvSlot& slot) const {
    ptx::wait(shared_.v_channel.full[owner()][slot.stage], slot.parity);
    return shared_.stages[slot.stage].v;
  }

  TL_DEVICE void release_k(const KvSlot& slot) const { release(shared_.k_channel, slot); }
  TL_DEVICE void release_v(const KvSlot& slot) const { release(shared_.v_channel, slot); }

  /// For a warp without rows, which leaves the shared memory's bandwidth to the others. It still
  /// waits for each tile, or it could arrive twice in one phase.
  TL_DEVICE LaneDestinations sit_out(int tile_tokens) {
    const LaneDestinations nowhere = finish_with_task();
    do {
      const KvSlot tile = next_tile(tile_tokens);
      wait_for_k(tile);
      release_k(tile);
      wait_for_v(tile);
      release_v(tile);
    } while (has_tile());
    return nowhere;
  }

 private:
  static constexpr int kSharedBit = 29;  // not a parity: both groups take the item
  static constexpr int kRelayBit = 30;
  static constexpr int kTaskBit = 31;
  static_assert((kBothGroups + 1) * Config::kMaxStages <= kSharedBit);

  TL_DEVICE bool has(int bit) const { return (parities_ >> bit & 1) != 0; }
  TL_DEVICE void set(int bit, bool value) {
    parities_ ^= static_cast<uint32_t>(has(bit) != value) << bit;
  }
  TL_DEVICE int owner() const { return has(kSharedBit) ? kBothGroups : group_; }

  /// Returns the parity to wait for on a barrier, and notes that its next phase has the other.
  TL_DEVICE uint32_t flip(int bit) {
    const uint32_t parity = parities_ >> bit & 1;
    parities_ ^= 1U << bit;
    return parity;
  }

  /// A group that has a tile to itself arrives for the other as well.
  TL_DEVICE void release(Channel<Config>& channel, const KvSlot& slot) const {
    release(channel.empty[slot.stage], has(kSharedBit) ? 1 : Config::kMathGroups);
  }

  TL_DEVICE static void release(ptx::Barrier& barrier, int arrivals) {
    ptx::sync_warp();
    if (lane_index() < arrivals) ptx::arrive(barrier);
  }

  const typename Config::Params& params_;
  Shared<Config>& shared_;
  int group_;
  uint32_t parities_ = 0;
  // ptxas would set a plain 0 before `grow_registers`, and so hold it in one of the few registers
  // that a loading warp has too. It cannot move a shuffle.
  Range part_{0, ptx::shuffle(0, 0)};
  bool is_last_part_ = true;
  int32_t position_ = 0;
  int stage_ = 0;
};

}  // namespace trunkline::cuda
