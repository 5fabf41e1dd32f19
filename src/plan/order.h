// Step 2: order the requests so that sharers are adjacent.
//
// Only speed depends on this order, since the next step compares neighbours exactly. So it may
// assume what holds in every prefix cache: once two rows differ, they never agree again.
//
// It is a quicksort on all groups at once. In each round, every request finds by bisection where it
// parts from its group's pivot. Those that part at the same place, to the same page, are a subtree,
// and form a group in the next round. A round reads O(log pages) entries of a row.
#pragma once

#include "plan/requests.h"

namespace trunkline::plan {

namespace detail {

struct OrderKey {
  int32_t group;
  int32_t parts_at;   ///< the position at which it leaves the pivot
  int32_t next_page;  ///< negative, and unique, if it has no more
  int32_t request;

  TL_INLINE bool same_subtree(const OrderKey& other) const {
    return group == other.group && parts_at == other.parts_at && next_page == other.next_page;
  }

  TL_INLINE bool operator<(const OrderKey& other) const {
    if (group != other.group) return group < other.group;
    if (parts_at != other.parts_at) return parts_at > other.parts_at;
    if (next_page != other.next_page) return next_page < other.next_page;
    return request < other.request;
  }
};

/// Where two requests part, or 0 if they have nothing in common.
TL_INLINE int32_t estimate_parting(const Requests& requests, const Request& a, const Request& b) {
  const auto differ = [&](int32_t column) {
    return requests.page(a, column) != requests.page(b, column);
  };
  const Range both = a.columns.intersect(b.columns);
  if (both.empty() || differ(both.begin)) return 0;
  const int64_t position = int64_t{first_where(both, differ)} * requests.page_size;
  return static_cast<int32_t>(lesser<int64_t>(position, lesser(a.live.end, b.live.end)));
}

/// The column that stands for a request as a whole: the first, unless a window has cut that off.
/// Then it is the first round number, on which requests with nearby windows are likely to agree.
TL_INLINE int32_t landmark(Range columns) {
  int32_t step = 1;
  while (step <= columns.size() / 4) step *= 2;
  return round_up(columns.begin, step);
}

TL_INLINE OrderKey order_key(const Requests& requests, int32_t group, int32_t index,
                             int32_t pivot) {
  if (index == pivot) return {group, kMaxLength + 1, -1 - index, index};
  const Request& request = requests[index];
  const int32_t parts_at = estimate_parting(requests, request, requests[pivot]);
  if (parts_at >= request.live.end) return {group, parts_at, -1 - index, index};
  const int32_t column = parts_at == 0 ? landmark(request.columns) : parts_at / requests.page_size;
  return {group, parts_at, requests.page(request, column), index};
}

}  // namespace detail

/// Returns the request at each rank.
template <class Executor>
TL_PORTABLE int32_t* given_order(Executor& exec, const Requests& requests) {
  auto* order = exec.template allocate<int32_t>(requests.count);
  exec.for_each(requests.count, [&](int32_t rank) { order[rank] = rank; });
  return order;
}

template <class Executor>
TL_PORTABLE int32_t* sharing_order(Executor& exec, const Requests& requests) {
  // A pivot is likely to lie in its group's largest subtree, so even a very deep forest needs only
  // O(log requests) rounds. The cap bounds the time on any table.
  constexpr int kMaxRounds = 48;
  const int32_t count = requests.count;
  int32_t* order = given_order(exec, requests);
  auto* keys = exec.template allocate<detail::OrderKey>(count);
  auto* groups_before = exec.template allocate<int64_t>(int64_t{count} + 1);
  auto* group_begin = exec.template allocate<int32_t>(int64_t{count} + 1);
  exec.for_each(count, [&](int32_t rank) { keys[rank] = {0, 0, 0, rank}; });

  const auto starts_group = [&](int32_t rank) {
    return rank == 0 || rank == count || !keys[rank].same_subtree(keys[rank - 1]);
  };
  // Two requests are adjacent in either order, so only a group of three needs another round.
  const auto third_in_group = [&](int32_t rank) {
    return rank >= 2 && keys[rank].same_subtree(keys[rank - 2]);
  };
  for (int round = 0; round < kMaxRounds && exec.find_first(count, third_in_group) < count;
       ++round) {
    exec.scan(groups_before, count, starts_group);
    exec.for_each(count + 1, [&](int32_t rank) {
      if (starts_group(rank)) group_begin[groups_before[rank]] = rank;
    });
    exec.for_each(count, [&](int32_t rank) {
      const auto group = static_cast<int32_t>(groups_before[rank + 1] - 1);
      const int32_t pivot = order[(group_begin[group] + group_begin[group + 1]) / 2];
      keys[rank] = detail::order_key(requests, group, order[rank], pivot);
    });
    exec.sort(keys, count);
    exec.for_each(count, [&](int32_t rank) { order[rank] = keys[rank].request; });
  }
  return order;
}

}  // namespace trunkline::plan
