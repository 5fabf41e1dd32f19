// Step 5: choose which of the forest's nodes are worth sharing.
#pragma once

#include "plan/forest.h"

namespace trunkline::plan {

namespace detail {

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
TL_INLINE void choose(const Forest& forest, Node& node, const Settings& settings,
                      const Thrift& thrift) {
  const Shape& shape = settings.shape;
  const CostModel& model = settings.model;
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
  node.chosen = tokens > 0 && node.level < thrift.max_levels &&
                node.wasted_ns > price_ns * thrift.price_factor * (1 << node.level / 8);
}

struct Ancestry {
  int32_t depth;
  int32_t node;
  int32_t ancestor;  ///< `depth` steps up; at the end there is none

  TL_INLINE bool operator<(const Ancestry& other) const {
    return depth != other.depth ? depth < other.depth : node < other.node;
  }
};

/// The `count` inner nodes, shallowest first. Each round doubles how far up every node can see.
template <class Executor>
TL_PORTABLE const Ancestry* sort_by_depth(Executor& exec, const Forest& forest, int32_t& count) {
  const auto is_used = [&](int32_t i) { return !forest.nodes[i].ranks.empty(); };
  const int64_t* place = exec.scan(forest.size, is_used);
  count = static_cast<int32_t>(place[forest.size]);
  auto* known = exec.template allocate<Ancestry>(count);
  auto* next = exec.template allocate<Ancestry>(count);
  exec.for_each(forest.size, [&](int32_t i) {
    if (is_used(i)) known[place[i]] = {1, i, forest.nodes[i].parent};
  });
  const auto is_below_root = [&](int32_t i) { return known[i].ancestor != kNoNode; };
  while (exec.any(count, is_below_root)) {
    exec.for_each(count, [&](int32_t i) {
      const Ancestry above =
          is_below_root(i) ? known[place[known[i].ancestor]] : Ancestry{0, 0, kNoNode};
      next[i] = {known[i].depth + above.depth, known[i].node, above.ancestor};
    });
    Ancestry* const spare = known;
    known = next;
    next = spare;
  }
  exec.sort(known, count);
  return known;
}

}  // namespace detail

struct Choices {
  int32_t shared = 0;
  int32_t declined = 0;
};

/// Decides from the roots down, one depth at a time.
template <class Executor>
TL_PORTABLE Choices choose_shared_nodes(Executor& exec, const Forest& forest,
                                        const Settings& settings, const Thrift& thrift) {
  const auto before = exec.mark();
  int32_t count = 0;
  const detail::Ancestry* sorted = detail::sort_by_depth(exec, forest, count);
  for (Range layer; layer.end < count;) {
    layer.begin = layer.end;
    layer.end = first_where({layer.begin, count},
                            [&](int32_t i) { return sorted[i].depth > sorted[layer.begin].depth; });
    exec.for_each(layer.size(), [&](int32_t i) {
      Node& node = forest.nodes[sorted[layer.begin + i].node];
      detail::inherit(forest, node);
      detail::choose(forest, node, settings, thrift);
    });
  }
  exec.rewind(before);

  // One pass counts both: the shared nodes in the upper half, and the declined in the lower.
  const int64_t counts = exec.sum(forest.size, [&](int32_t i) {
    detail::inherit(forest, forest.nodes[forest.size + i]);
    const Node& node = forest.nodes[i];
    return node.chosen ? int64_t{1} << 32 : int64_t{node.common.empty() ? 0 : 1};
  });
  return {static_cast<int32_t>(counts >> 32), static_cast<int32_t>(counts)};
}

}  // namespace trunkline::plan
