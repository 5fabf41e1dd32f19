// What the planner is told, besides the batch.
#pragma once

#include "core/mask.h"
#include "plan/cost_model.h"

namespace trunkline::plan {

/// Keeps packed row indices, and the number of work items, within 32 bits.
constexpr int64_t kMaxQueryHeads = int64_t{1} << 26;  // query tokens x q_heads

/// What a plan's memory holds. Where states or cells run out, the planner makes do with less.
struct Limits {
  int64_t query_tokens = kMaxQueryHeads;
  int64_t cells = int64_t{1} << 30;
  int64_t states = INT64_MAX;  ///< per query head
};

struct Settings {
  Shape shape;
  Mask mask;
  CostModel model{};
  Limits limits{};
  bool share = true;
  bool batch_invariant = false;
  int32_t forced_splits = 0;  ///< if not 0, the number of parts to cut each range into

  /// Whether they ask for the same. The model and the limits follow from that and the device.
  friend bool operator==(const Settings& a, const Settings& b) {
    return a.shape == b.shape && a.mask == b.mask && a.share == b.share &&
           a.batch_invariant == b.batch_invariant && a.forced_splits == b.forced_splits;
  }
};

/// How much of its freedom the planner uses. Each step down needs fewer states and cells, and the
/// last needs no more than any `Limits` of capacity.h allow.
struct Thrift {
  int32_t max_levels;         ///< shared nodes above a request
  double price_factor;        ///< above 1, only the nodes that save the most are shared
  int32_t max_cut_row_tiles;  ///< a range with more rows than this is left whole

  TL_INLINE static Thrift at_step(int step) {
    switch (step) {
      case 0:
        return {32, 1, INT32_MAX};
      case 1:
        return {4, 8, INT32_MAX};
      case 2:
        return {1, 8, INT32_MAX};
      case 3:
        return {1, 64, 1};
      case 4:
        return {0, 1, 1};
      default:
        return {0, 1, 0};
    }
  }
};

}  // namespace trunkline::plan
