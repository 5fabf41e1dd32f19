// The warp that hands items to the math groups. It follows the chain of dependent loads from
// item to row to q ahead of time, so that they never wait for global memory.
#pragma once

#include "cuda/pipeline/block.cuh"
#include "cuda/pipeline/gather.cuh"

namespace trunkline::cuda {

template <class Config>
class TaskLoader {
 public:
  using Params = typename Config::Params;

  TL_DEVICE TaskLoader(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared) {}

  TL_DEVICE void run(Range items) {
    for_each_item<Config>(params_, items, [&](const WorkItem& item, int owner, int first_stage) {
#pragma unroll 1
      for (int group = 0; group < Config::kMathGroups; ++group) {
        if (owner == group || owner == kBothGroups) hand_over(item, group, owner, first_stage);
      }
    });
    for (int group = 0; group < Config::kMathGroups; ++group) {
      Task& task = acquire(group);
      if (lane_index() == 0) task.tokens = {};
      publish(group);
    }
  }

 private:
  /// What a math warp's 16 rows are: packed rows of the item, under one KV head.
  struct WarpRows {
    Range rows;
    int32_t kv_head;
  };

  struct LocatedRow {
    RowTask task;
    const uint16_t* q;
  };

  TL_DEVICE static WarpRows rows_of(const WorkItem& item, int first_row, int warp) {
    if (item.narrow) {
      const int32_t head = item.heads.begin + warp;
      return {head < item.heads.end ? item.rows : Range{}, head};
    }
    const int32_t begin = first_row + warp * kWarpRows;
    return {item.rows.intersect({begin, begin + kWarpRows}), item.heads.begin};
  }

  /// Padding sees everything, so that it never asks for a mask. Its q is left as it was.
  TL_DEVICE LocatedRow locate(const WorkItem& item, int first_row, int index) const {
    const Problem& problem = params_.job.problem;
    const WarpRows warp = rows_of(item, first_row, index / kWarpRows);
    if (index % kWarpRows >= warp.rows.size()) {
      return {{{0, INT32_MAX}, Destination::none()}, nullptr};
    }
    const uint32_t packed = warp.rows.begin + index % kWarpRows;
    const Row& row = params_.job.work.rows[params_.group.quotient(packed)];
    const auto q_head =
        static_cast<int>(warp.kv_head * problem.shape.group() + params_.group.remainder(packed));
    const Range visible = row.visible.intersect(item.tokens);
    return {{visible, Destination::of(problem.shape, item, row, q_head, visible.begin)},
            problem.q.at<const uint16_t>(row.token, q_head)};
  }

  TL_DEVICE void hand_over(const WorkItem& item, int group, int owner, int first_stage) {
    const Problem& problem = params_.job.problem;
    const int lane = lane_index();
    const int first_row = item.rows.begin + (owner == kBothGroups ? group * kGroupRows : 0);
    const LocatedRow low = locate(item, first_row, lane);
    const LocatedRow high = locate(item, first_row, kWarpSize + lane);

    Task& task = acquire(group);
    task.rows[lane] = low.task;
    task.rows[kWarpSize + lane] = high.task;
    if (lane == 0) {
      task.tokens = item.tokens;
      task.first_stage = first_stage;
      task.owner = owner;
      task.narrow = item.narrow;
      task.chunking = item.chunking;
    }
#pragma unroll 1
    for (int warp = 0; warp < kGroupWarps; ++warp) {
      const int row = warp * kWarpRows;
      const int count = rows_of(item, first_row, warp).rows.size();
      const RowSource source{row < kWarpSize ? low.q : high.q, ~0U, problem.shape.qk_dim,
                             params_.q_aligned};
      if (count > 0) gather<kWarpRows>(shared_.q[group], row, count, source, row % kWarpSize);
    }
    ptx::hold_for_copies(shared_.task_full[group]);
    publish(group);
  }

  TL_DEVICE Task& acquire(int group) {
    ptx::wait(shared_.task_empty[group], parities_ >> group & 1);
    parities_ ^= 1U << group;
    return shared_.tasks[group];
  }

  TL_DEVICE void publish(int group) {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::arrive(shared_.task_full[group]);
  }

  const Params& params_;
  Shared<Config>& shared_;
  uint32_t parities_ = ~0U;  // a bit per group; a fresh task counts as emptied
};

}  // namespace trunkline::cuda
