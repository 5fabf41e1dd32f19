// From a block table to work items. docs/how-it-works.md walks through the steps.
//
// They fall into three stages, since a GPU reads the table with many blocks and does the rest with
// one: `survey`, `read_row` for each rank, and `arrange`.
#pragma once

#include "plan/choose.h"
#include "plan/forest.h"
#include "plan/order.h"
#include "plan/requests.h"
#include "plan/schedule.h"
#include "plan/spans.h"
#include "plan/table.h"

namespace trunkline::plan {

/// Its arrays belong to the executor that made it.
struct Planned {
  Requests requests;
  Forest forest;
  Work work;
  Choices choices;
  int32_t thrift_step = 0;
};

template <class Executor>
TL_PORTABLE Requests survey(Executor& exec, const BatchArrays& batch, const Settings& settings) {
  const Requests requests = read_requests(exec, batch, settings);
  if (settings.share) {
    order_for_sharing(exec, batch, requests, settings.shape.page_size);
  } else {
    order_as_given(exec, requests);
  }
  return requests;
}

template <class Executor>
TL_PORTABLE Planned arrange(Executor& exec, const Requests& requests, const Settings& settings) {
  Planned planned{.requests = requests, .forest = {}, .work = {}, .choices = {}};
  const auto has_common_range = [&](int32_t gap) { return requests.common_ends[gap] > 0; };
  bool shares = exec.any(requests.count, has_common_range);
  bool may_gang = true;

  const auto start = exec.mark();
  for (;; exec.rewind(start)) {
    const Thrift thrift = Thrift::at_step(planned.thrift_step);
    // With nothing to share, the schedule and the bits are those of sharing turned off.
    if (!shares) order_as_given(exec, requests);
    planned.forest = leaves_only(exec, requests);
    if (shares) {
      find_common_ranges(exec, requests, planned.forest, settings);
      planned.choices = choose_shared_nodes(exec, planned.forest, settings, thrift);
      shares = planned.choices.shared > 0;
      if (!shares) continue;
    }
    Row* rows = list_rows(exec, requests, planned.forest, settings);
    const Spans spans = make_spans(exec, planned.forest, rows, settings, may_gang);
    planned.work = schedule(exec, requests, planned.forest, spans, rows, settings, thrift);
    if (planned.work.tally != nullptr) return planned;
    // A gang multiplies the items of each short range, and is worth less than sharing.
    if (spans.gang == 1) ++planned.thrift_step;
    may_gang = false;
  }
}

/// A bound on what a stage holds from `allocate` at any time, with arrays aligned to 16 bytes.
inline size_t scratch_bytes(int64_t requests, const Settings& settings) {
  // A request brings two nodes, four spans, and entries in the lists that order and number them.
  constexpr size_t kPerRequest = 2 * sizeof(Node) + 4 * sizeof(Span) + 24 * sizeof(int64_t);
  constexpr size_t kPerPiece = sizeof(detail::Cell) + sizeof(detail::Piece) + 3 * sizeof(int64_t);
  const int64_t per_token = sizeof(int64_t) * (settings.mask.parts() == 1 ? 1 : 4);
  const int64_t pieces = settings.limits.cells + settings.model.max_shares();
  return requests * kPerRequest + pieces * kPerPiece + settings.limits.query_tokens * per_token +
         1024;
}

/// The first two stages, on the host.
template <class Executor>
Requests read_batch(Executor& exec, const BatchArrays& batch, const Settings& settings) {
  Requests requests = survey(exec, batch, settings);
  for (int32_t rank = 0; rank < requests.count; ++rank) {
    read_row(exec, batch, requests, rank, settings);
  }
  set_aside_bad_rows(exec, batch, requests);
  return requests;
}

template <class Executor>
Planned run_all_stages(Executor& exec, const BatchArrays& batch, const Settings& settings) {
  return arrange(exec, read_batch(exec, batch, settings), settings);
}

}  // namespace trunkline::plan
