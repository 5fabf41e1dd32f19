// Step 4: choose which of the forest's nodes are worth sharing.
#pragma once

#include "plan/cost_model.h"
#include "plan/forest.h"

namespace trunkline::plan {

namespace detail {

/// Bounds the states of a row, and so the workspace, whatever the table holds.
constexpr int32_t kMaxLevels = 32;

TL_INLINE void inherit(const Forest& forest, Node& node) {
  if (node.parent == kNoNode) return;
  const Node& parent = forest.nodes[node.parent];
  node.above = parent.chosen ? node.parent : parent.above;
  node.level = parent.level + (parent.chosen ? 1 : 0);
  if (!parent.chosen) node.wasted_ns = parent.wasted_ns * node.ranks.size() / parent.ranks.size();
}

/// A declined node's tokens pass to its children, each of which reads them. That waste adds up
/// down the tree, and a node is chosen once it exceeds the price: an item, and a state per row.
/// So a long chain of short nodes is shared in a few strides.
TL_INLINE void choose(const Forest& forest, Node& node, const Shape& shape,
                      const CostModel& model) {
  const int32_t tokens = forest.own_token_count(node);
  const double reread_ns = shape.kv_bytes() / model.reread_bytes_per_ns;
  node.wasted_ns += reread_ns * tokens * (node.children - 1);

  const int32_t rows = forest.rows(node).size() * shape.group();
  // The only shared level also turns the leaf's direct write into a state.
  const bool is_only_level = node.level == 0 && node.children == node.ranks.size();
  const int states_per_row = is_only_level ? 2 : 1;
  const double price_ns = model.item_ns * ceil_div(rows, model.wide.max_rows) +
                          model.state_ns(shape) * rows * states_per_row;
  // The price rises with depth, so that a deep tree spreads its levels before it meets the cap.
  node.chosen =
      tokens > 0 && node.level < kMaxLevels && node.wasted_ns > price_ns * (1 << node.level / 8);
}

struct Ancestry {
  int32_t depth;
  int32_t node;
  int32_t ancestor;  ///< `depth` steps up; at the end there is none

  TL_INLINE bool operator<(const Ancestry& other) const {
    return depth != other.depth ? depth < other.depth : node < other.node;
  }
};

/// The inner nodes, shallowest first. Each round doubles how far up every node can see.
template <class Executor>
TL_PORTABLE const Ancestry* sort_by_depth(Executor& exec, const Forest& forest) {
  auto* known = exec.template allocate<Ancestry>(forest.size);
  auto* next = exec.template allocate<Ancestry>(forest.size);
  exec.for_each(forest.size, [&](int32_t i) { known[i] = {1, i, forest.nodes[i].parent}; });
  const auto is_below_root = [&](int32_t i) { return known[i].ancestor != kNoNode; };
  while (exec.find_first(forest.size, is_below_root) < forest.size) {
    exec.for_each(forest.size, [&](int32_t i) {
      const Ancestry above = is_below_root(i) ? known[known[i].ancestor] : Ancestry{0, 0, kNoNode};
      next[i] = {known[i].depth + above.depth, i, above.ancestor};
    });
    Ancestry* const spare = known;
    known = next;
    next = spare;
  }
  exec.sort(known, forest.size);
  return known;
}

}  // namespace detail

/// Decides from the roots down, one depth at a time.
template <class Executor>
TL_PORTABLE void choose_shared_nodes(Executor& exec, const Forest& forest, const Shape& shape,
                                     const CostModel& model) {
  const detail::Ancestry* sorted = detail::sort_by_depth(exec, forest);
  for (Range layer; layer.end < forest.size;) {
    layer.begin = layer.end;
    layer.end = first_where({layer.begin, forest.size},
                            [&](int32_t i) { return sorted[i].depth > sorted[layer.begin].depth; });
    exec.for_each(layer.size(), [&](int32_t i) {
      Node& node = forest.nodes[sorted[layer.begin + i].node];
      if (node.ranks.empty()) return;
      detail::inherit(forest, node);
      detail::choose(forest, node, shape, model);
    });
  }
  exec.for_each(forest.size,
                [&](int32_t rank) { detail::inherit(forest, forest.nodes[forest.size + rank]); });
}

}  // namespace trunkline::plan
