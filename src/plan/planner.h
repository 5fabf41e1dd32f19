// From a block table to work items. docs/how-it-works.md walks through the steps.
#pragma once

#include "plan/choose.h"
#include "plan/forest.h"
#include "plan/order.h"
#include "plan/requests.h"
#include "plan/schedule.h"
#include "plan/spans.h"

namespace trunkline::plan {

struct Settings {
  Shape shape;
  Mask mask;
  CostModel model;
  bool share = true;
  int32_t forced_splits = 0;
};

/// Its arrays belong to the executor that made it. With a fault, nothing else is set.
struct Planned {
  Requests requests;
  Forest forest;
  Work work;
  int64_t shared_nodes = 0;
  int64_t declined_nodes = 0;
};

template <class Executor>
TL_PORTABLE Planned make_plan(Executor& exec, const BatchArrays& batch, const Settings& settings) {
  Planned planned;
  const Requests& requests = planned.requests =
      read_requests(exec, batch, settings.shape, settings.mask);
  if (requests.fault.kind != Fault::Kind::none) return planned;

  Forest& forest = planned.forest;
  if (settings.share) {
    forest = leaves_only(exec, requests, sharing_order(exec, requests));
    find_common_ranges(exec, requests, forest);
    choose_shared_nodes(exec, forest, settings.shape, settings.model);
    planned.shared_nodes =
        exec.sum(forest.size, [&](int32_t i) { return forest.nodes[i].chosen ? 1 : 0; });
    planned.declined_nodes = exec.sum(forest.size, [&](int32_t i) {
      return forest.nodes[i].chosen || forest.nodes[i].common.empty() ? 0 : 1;
    });
  }
  // With nothing to share, the schedule and the bits are those of sharing turned off.
  if (planned.shared_nodes == 0) forest = leaves_only(exec, requests, given_order(exec, requests));

  const Spans spans = make_spans(exec, forest, settings.shape, settings.model);
  planned.work = schedule(exec, requests, forest, spans, settings.shape, settings.mask,
                          settings.forced_splits);
  return planned;
}

}  // namespace trunkline::plan
