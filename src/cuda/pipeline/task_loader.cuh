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
  struct LocatedRow {
    RowTask task;
    int32_t token = 0;
    int32_t q_head = 0;
  };

  /// Padding sees everything, so that it never asks for a mask. Its q is left as it was.
  TL_DEVICE LocatedRow locate(const WorkItem& item, int rank, int index) const {
    const Shape& shape = params_.job.problem.shape;
    const WarpRows warp = Config::rows_of(item, rank, index / kWarpRows);
    if (index % kWarpRows >= warp.rows.size()) return {{{0, INT32_MAX}, Destination::none()}};
    const uint32_t packed = warp.rows.begin + index % kWarpRows;
    const Row& row = params_.job.work.rows[params_.group.quotient(packed)];
    const auto q_head =
        static_cast<int>(warp.kv_head * shape.group() + params_.group.remainder(packed));
    const Range visible = row.visible.intersect(item.tokens);
    return {{visible, Destination::of(shape, item, row, q_head, visible.begin)}, row.token, q_head};
  }

  TL_DEVICE void hand_over(const WorkItem& item, int group, int owner, int first_stage) {
    const Problem& problem = params_.job.problem;
    const int lane = lane_index();
    const int rank = owner == kBothGroups ? group : 0;
    const LocatedRow low = locate(item, rank, lane);
    const LocatedRow high = locate(item, rank, kWarpSize + lane);

    if (Config::takes_all_queries(item) && group == 0) wait_until_free(1);
    Task& task = acquire(group);
    task.rows[lane] = low.task;
    task.rows[kWarpSize + lane] = high.task;
    if (lane == 0) {
      task.tokens = item.tokens;
      task.first_stage = first_stage;
      task.owner = owner;
      task.narrow = Config::is_narrow(item);
      task.chunking = item.chunking;
    }
#pragma unroll 1
    for (int warp = 0; warp < kGroupWarps; ++warp) {
      const int count = Config::rows_of(item, rank, warp).rows.size();
      if (count == 0) continue;
      const bool is_low = warp * kWarpRows < kWarpSize;
      const auto bring = [&](auto& tile, int first_row, Half half) {
        const TokenArray& from = half == Half::k ? problem.q : problem.qv;
        const RowSource source{from.at<const uint16_t>(is_low ? low.token : high.token,
                                                       is_low ? low.q_head : high.q_head),
                               ~0U, half == Half::k ? problem.shape.k_dim() : problem.shape.v_dim,
                               params_.q_aligned};
        gather<kWarpRows>(tile, first_row, count, source, warp * kWarpRows % kWarpSize);
      };
      Config::place_queries(shared_.queries, item, group, warp, bring);
    }
    ptx::hold_for_copies(shared_.task_full[group]);
    publish(group);
  }

  TL_DEVICE void wait_until_free(int group) const {
    ptx::wait(shared_.task_empty[group], parities_ >> group & 1);
  }

  TL_DEVICE Task& acquire(int group) {
    wait_until_free(group);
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
