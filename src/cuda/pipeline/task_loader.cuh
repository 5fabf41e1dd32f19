// The warp that hands items to the math groups. It follows the chain of dependent loads from
// item to row to q ahead of time, so that they never wait for global memory.
#pragma once

#include "cuda/pipeline/block.cuh"
#include "cuda/pipeline/gather.cuh"
#include "cuda/pipeline/widen.cuh"

namespace trunkline::cuda {

template <class T, class Config>
class TaskLoader {
 public:
  using Params = typename Config::Params;

  TL_DEVICE TaskLoader(const Params& params, Shared<Config>& shared)
      : params_(params), shared_(shared) {}

  TL_DEVICE void run(Range items) {
    for_each_item(params_, shared_, items, [&](const WorkItem& item, int owner, int first_stage) {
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
  static constexpr bool kMayWiden = std::is_same_v<T, Bf16> && !Config::kMultipliesFp8;

  struct LocatedRow {
    RowTask task;
    RowId id;
    int32_t token = 0;
  };

  /// Padding sees everything, so that it never asks for a mask. Its q is left as it was.
  TL_DEVICE LocatedRow locate(const WorkItem& item, int rank, int index) const {
    const Shape& shape = params_.job.problem.shape;
    const WarpRows warp = Config::rows_of(item, rank, index / kWarpRows);
    if (index % kWarpRows >= warp.rows.size()) return {{{0, INT32_MAX}, Destination::none()}, {0}};
    const uint32_t packed = warp.rows.begin + index % kWarpRows;
    const uint32_t number = params_.group.quotient(packed);
    const Row& row = params_.job.work.rows[number];
    const auto q_head =
        static_cast<int>(warp.kv_head * shape.group() + params_.group.remainder(packed));
    const Range visible = row.visible.intersect(item.tokens);
    return {{visible, Destination::of(shape, item, row, q_head, visible.begin)},
            RowId::of(shape, number, q_head),
            row.token};
  }

  TL_DEVICE void hand_over(const WorkItem& item, int group, int owner, int first_stage) {
    const Problem& problem = params_.job.problem;
    const int lane = lane_index();
    const int rank = owner == kBothGroups ? group : 0;
    const LocatedRow low = locate(item, rank, lane);
    const LocatedRow high = locate(item, rank, kWarpSize + lane);

    if (Config::takes_all_queries(item) && group == 0) wait_until_free(1);
    Task& task = acquire(group);
    task.rows.tasks[lane] = low.task;
    task.rows.tasks[kWarpSize + lane] = high.task;
    task.rows.ids[lane] = low.id;
    task.rows.ids[kWarpSize + lane] = high.id;
    if (lane == 0) {
      task.tokens = item.tokens;
      task.first_stage = first_stage;
      task.owner = owner;
      task.narrow = Config::is_narrow(item);
      task.has_whole_strips = has_whole_strips(item);
      task.chunking = item.chunking;
    }

    const bool widens = problem.shape.q_dtype == DType::float8_e4m3;
    for_each_strip(
        item, group, rank, [&](auto& tile, int first_row, Half half, int warp, int count) {
          const bool is_low = warp * kWarpRows < kWarpSize;
          const TokenArray& from = half == Half::k ? problem.q : problem.qv;
          const RowSource source{
              from.at<const uint16_t>(is_low ? low.token : high.token,
                                      (is_low ? low.id : high.id).q_head(params_.job)),
              ~0U, half == Half::k ? params_.q_columns : params_.qv_columns, params_.q_aligned};
          const int first_lane = warp * kWarpRows % kWarpSize;
          if (kMayWiden && TL_SELDOM(widens))
            return gather<kWarpRows, true>(tile, first_row, count, source, first_lane);
          gather<kWarpRows, false>(tile, first_row, count, source, first_lane);
        });
    if (kMayWiden && TL_SELDOM(widens)) {
      ptx::wait_for_copies();
      ptx::sync_warp();
      for_each_strip(item, group, rank, [](auto& tile, int first_row, Half, int, int) {
        widen_strip<T>(tile, first_row);
      });
      Config::finish_reading();
    }
    ptx::hold_for_copies(shared_.task_full[group]);
    publish(group);
  }

  /// Calls `visit(tile, first_row, half, warp, rows)` for each warp's part of Q.
  template <class Visit>
  TL_DEVICE void for_each_strip(const WorkItem& item, int group, int rank, Visit visit) const {
#pragma unroll 1
    for (int warp = 0; warp < kGroupWarps; ++warp) {
      const int count = Config::rows_of(item, rank, warp).rows.size();
      if (count == 0) continue;
      Config::place_queries(
          shared_.queries, item, group, warp,
          [&](auto& tile, int first_row, Half half) { visit(tile, first_row, half, warp, count); });
    }
  }

  TL_DEVICE bool has_whole_strips(const WorkItem& item) const {
    const Divisor& page_size = params_.page_size;
    return (params_.job.problem.shape.page_size | item.shift) % kStripRows == 0 ||
           page_size.quotient(item.tokens.begin + item.shift) ==
               page_size.quotient(item.tokens.end - 1 + item.shift);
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
