// Step 2: order the requests so that sharers are adjacent.
//
// Only speed depends on this order, since the next step compares neighbours exactly. So it may
// assume what holds in every prefix cache: once two rows differ, they never agree again.
//
// It is a quicksort on all groups at once. In each round, every request finds by bisection where it
// parts from its group's pivot. Those that part at the same place, to the same page, are a subtree,
// and form a group in the next round. A round reads O(log pages) entries of a row. They have not
// been checked yet, but are only compared.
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
TL_INLINE int32_t estimate_parting(const BatchArrays& batch, const Request& a, const Request& b,
                                   int32_t page_size) {
  const auto differ = [&](int32_t column) {
    return a.given_page(batch, column) != b.given_page(batch, column);
  };
  const Range both = a.columns.intersect(b.columns);
  if (both.empty() || a.shift != b.shift || differ(both.begin)) return 0;
  return a.position_at(first_where(both, differ), page_size, lesser(a.live.end, b.live.end));
}

/// The column that stands for a request as a whole: the first, unless a window has cut that off.
/// Then it is the first round number, on which requests with nearby windows are likely to agree.
TL_INLINE int32_t landmark(Range columns) {
  int32_t step = 1;
  while (step <= columns.size() / 4) step *= 2;
  return round_up(columns.begin, step);
}

TL_INLINE OrderKey order_key(const BatchArrays& batch, const Requests& requests, int32_t group,
                             int32_t index, int32_t pivot, int32_t page_size) {
  if (index == pivot) return {group, kMaxLength + 1, -1 - index, index};
  const Request& request = requests[index];
  const int32_t parts_at = estimate_parting(batch, request, requests[pivot], page_size);
  if (parts_at >= request.live.end) return {group, parts_at, -1 - index, index};
  const int32_t column =
      parts_at == 0 ? landmark(request.columns) : (parts_at + request.shift) / page_size;
  const uint32_t page = static_cast<uint32_t>(request.given_page(batch, column));
  const uint32_t of_shift = static_cast<uint32_t>(request.shift) * 0x9E3779B1U;
  return {group, parts_at, static_cast<int32_t>((page ^ of_shift) & INT32_MAX), index};
}

}  // namespace detail

template <class Executor>
TL_PORTABLE void order_as_given(Executor& exec, const Requests& requests) {
  exec.for_each(requests.count, [&](int32_t rank) { requests.order[rank] = rank; });
}

template <class Executor>
TL_PORTABLE void order_for_sharing(Executor& exec, const BatchArrays& batch,
                                   const Requests& requests, int32_t page_size) {
  // A pivot is likely to lie in its group's largest subtree, so even a very deep forest needs only
  // O(log requests) rounds. The cap bounds the time on any table.
  constexpr int kMaxRounds = 48;
  const int32_t count = requests.count;
  auto* keys = exec.template allocate<detail::OrderKey>(count);
  auto* pivots = exec.template allocate<int32_t>(count);
  exec.for_each(count, [&](int32_t rank) {
    keys[rank] = {rank < requests.given ? 0 : 1, 0, 0, rank};
  });

  const auto starts_group = [&](int32_t rank) {
    return rank == 0 || !keys[rank].same_subtree(keys[rank - 1]);
  };
  // Two requests are adjacent in either order, so only a group of three needs another round.
  const auto third_in_group = [&](int32_t rank) {
    return rank >= 2 && keys[rank].same_subtree(keys[rank - 2]);
  };
  const auto before_rounds = exec.mark();
  for (int round = 0; round < kMaxRounds && exec.any(count, third_in_group); ++round) {
    const int64_t* groups_before = exec.scan(count, starts_group);
    const auto group_of = [&](int32_t rank) {
      return static_cast<int32_t>(groups_before[rank + 1] - 1);
    };
    exec.for_each(count, [&](int32_t rank) {
      if (!starts_group(rank)) return;
      const int32_t group = group_of(rank);
      const int32_t end =
          first_where({rank, count}, [&](int32_t i) { return group_of(i) > group; });
      pivots[group] = keys[(rank + end) / 2].request;
    });
    exec.for_each(count, [&](int32_t rank) {
      const int32_t group = group_of(rank);
      keys[rank] =
          detail::order_key(batch, requests, group, keys[rank].request, pivots[group], page_size);
    });
    exec.sort(keys, count);
    exec.rewind(before_rounds);
  }
  exec.for_each(count, [&](int32_t rank) { requests.order[rank] = keys[rank].request; });
}

}  // namespace trunkline::plan
