// Step 4: nest the ranges that neighbours have in common into a forest.
#pragma once

#include "plan/min_tree.h"
#include "plan/requests.h"

namespace trunkline::plan {

constexpr int32_t kNoNode = -1;

/// A run of requests, and the positions at which all of them see the same tokens. That range
/// contains the parent's: it ends later and, under a window, may also begin earlier.
struct Node {
  Range ranks{};  ///< empty if this entry is unused
  Range common{};
  int32_t children = 0;
  int32_t parent = kNoNode;

  bool chosen = false;      ///< read once for all its requests; every leaf is
  int32_t above = kNoNode;  ///< the nearest chosen ancestor
  int32_t level = 0;        ///< the number of chosen ancestors
  double wasted_ns = 0;     ///< by the declined nodes from `above` down to here

  TL_INLINE bool is_shared() const { return chosen && children > 0; }
};

/// Node i < size is the one, if any, whose first two children meet after rank i. Node size + i is
/// the leaf of rank i.
struct Forest {
  const int64_t* first_row = nullptr;  ///< [size + 1]: query tokens before each rank
  Node* nodes = nullptr;
  int32_t size = 0;

  TL_INLINE int32_t node_count() const { return 2 * size; }
  TL_INLINE Range rows(const Node& node) const {
    return {static_cast<int32_t>(first_row[node.ranks.begin]),
            static_cast<int32_t>(first_row[node.ranks.end])};
  }

  /// The part of a node's range before (side 0) or after (side 1) what its ancestors read.
  TL_INLINE Range own_tokens(const Node& node, int side) const {
    if (node.above == kNoNode) return side == 0 ? Range{} : node.common;
    const Range covered = nodes[node.above].common;
    return side == 0 ? Range{node.common.begin, covered.begin}
                     : Range{covered.end, node.common.end};
  }

  TL_INLINE int32_t own_token_count(const Node& node) const {
    return own_tokens(node, 0).size() + own_tokens(node, 1).size();
  }
};

/// Every request on its own.
template <class Executor>
TL_PORTABLE Forest leaves_only(Executor& exec, const Requests& requests) {
  const int32_t size = requests.count;
  Node* nodes = exec.template allocate<Node>(2 * int64_t{size});
  const int64_t* first_row = exec.scan(size, [&](int32_t rank) {
    const Request& request = requests.at_rank(rank);
    nodes[rank] = {};
    nodes[size + rank] = {.ranks = {rank, rank + 1}, .common = request.live, .chosen = true};
    return request.queries.size();
  });
  return {first_row, nodes, size};
}

/// Adds a node for each longest run of neighbours that have a range in common.
template <class Executor>
TL_PORTABLE void find_common_ranges(Executor& exec, const Requests& requests, const Forest& forest,
                                    const Settings& settings) {
  const int32_t size = forest.size;
  const auto before = exec.mark();
  const MinTree ends(exec, size + 1, [&](int32_t gap) { return requests.common_ends[gap]; });
  // Without a window, every range begins at 0.
  const bool has_window = settings.mask.hides_early_keys();
  const MinTree begins(exec, has_window ? size : 0,
                       [&](int32_t rank) { return -forest.nodes[size + rank].common.begin; });

  auto* node_of_gap = exec.template allocate<int32_t>(int64_t{size} + 1);
  exec.for_each(size + 1, [&](int32_t gap) {
    const int32_t end = ends[gap];
    node_of_gap[gap] = kNoNode;
    if (end == 0) return;
    const int32_t first = ends.first_below<-1>(gap - 1, end);
    const int32_t first_gap = ends.first_below<1>(first + 1, end + 1);
    Node& node = forest.nodes[first_gap - 1];
    node_of_gap[gap] = first_gap - 1;
    exec.add(node.children, gap == first_gap ? 2 : 1);
    if (gap != first_gap) return;

    node.ranks = {first, ends.first_below<1>(gap + 1, end)};
    const Range common{has_window ? -begins.minimum(node.ranks) : 0, end};
    node.common = settings.batch_invariant ? whole_chunks_in(common) : common;
  });

  exec.for_each(forest.node_count(), [&](int32_t i) {
    const Range ranks = forest.nodes[i].ranks;
    if (ranks.empty()) return;
    const bool left_is_closer = ends[ranks.begin] > ends[ranks.end];
    forest.nodes[i].parent = node_of_gap[left_is_closer ? ranks.begin : ranks.end];
  });
  exec.rewind(before);
}

}  // namespace trunkline::plan
