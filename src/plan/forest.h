// Step 3: compare neighbours exactly, which defines the forest.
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
  const int32_t* order = nullptr;      ///< the request at each rank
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
TL_PORTABLE Forest leaves_only(Executor& exec, const Requests& requests, const int32_t* order) {
  const int32_t size = requests.count;
  const Forest forest{.order = order,
                      .first_row = exec.scan(
                          size, [&](int32_t rank) { return requests[order[rank]].queries.size(); }),
                      .nodes = exec.template allocate<Node>(2 * int64_t{size}),
                      .size = size};
  exec.for_each(size, [&](int32_t rank) {
    forest.nodes[rank] = {};
    forest.nodes[size + rank] = {
        .ranks = {rank, rank + 1}, .common = requests[order[rank]].live, .chosen = true};
  });
  return forest;
}

namespace detail {

/// Two requests share a token only if they hold the same page at the same position and both see it.
/// Returns the end of the run of such tokens that starts at the first that both see, or 0.
template <class Team>
TL_PORTABLE int32_t common_end(const Team& team, const Requests& requests, const Request& a,
                               const Request& b) {
  const Range both = a.live.intersect(b.live);
  if (both.empty()) return 0;
  const Range columns = a.columns.intersect(b.columns);
  const int32_t* of_a = requests.pages + (a.table + columns.begin);
  const int32_t* of_b = requests.pages + (b.table + columns.begin);
  const int64_t equal =
      team.find_first(columns.size(), [=](int64_t i) { return of_a[i] != of_b[i]; });
  if (equal == 0) return 0;
  const auto end =
      static_cast<int32_t>(lesser<int64_t>((columns.begin + equal) * requests.page_size, both.end));
  // A node begins where its last window does. A request whose window is far ahead would take more
  // from its neighbours' range than it adds.
  const int32_t lag = both.begin - lesser(a.live.begin, b.live.begin);
  return lag > end - both.begin ? 0 : end;
}

}  // namespace detail

/// Adds a node for each longest run of neighbours that have a range in common.
template <class Executor>
TL_PORTABLE void find_common_ranges(Executor& exec, const Requests& requests,
                                    const Forest& forest) {
  const int32_t size = forest.size;
  const auto at_rank = [&](int32_t rank) -> const Request& { return requests[forest.order[rank]]; };

  // Gap g lies between ranks g - 1 and g; the two outermost have nothing in common.
  auto* ends = exec.template allocate<int32_t>(int64_t{size} + 1);
  auto* node_of_gap = exec.template allocate<int32_t>(int64_t{size} + 1);
  exec.for_each_team(size + 1, [&](int32_t gap, const auto& team) {
    const bool inner = gap > 0 && gap < size;
    const int32_t end =
        inner ? detail::common_end(team, requests, at_rank(gap - 1), at_rank(gap)) : 0;
    team.once([&] {
      ends[gap] = end;
      node_of_gap[gap] = kNoNode;
    });
  });

  const MinTree by_end(exec, size + 1, [&](int32_t gap) { return ends[gap]; });
  const MinTree by_begin(exec, size, [&](int32_t rank) { return -at_rank(rank).live.begin; });
  exec.for_each(size, [&](int32_t gap) {
    const int32_t end = ends[gap];
    if (end == 0) return;
    const int32_t first = by_end.first_below<-1>(gap - 1, end + 1);
    if (ends[first] == end) return;  // an earlier gap stands for this node

    Node node{.ranks = {first, gap}, .children = 1};
    for (; ends[node.ranks.end] == end; ++node.children) {
      node_of_gap[node.ranks.end] = gap - 1;
      node.ranks.end = by_end.first_below<1>(node.ranks.end + 1, end + 1);
    }
    node.common = {-by_begin.minimum(node.ranks), end};
    forest.nodes[gap - 1] = node;
  });

  exec.for_each(forest.node_count(), [&](int32_t i) {
    const Range ranks = forest.nodes[i].ranks;
    if (ranks.empty()) return;
    const bool left_is_closer = ends[ranks.begin] > ends[ranks.end];
    forest.nodes[i].parent = node_of_gap[left_is_closer ? ranks.begin : ranks.end];
  });
}

}  // namespace trunkline::plan
