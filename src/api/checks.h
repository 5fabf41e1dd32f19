// From the caller's views to the engine's problems. Nothing past here checks an argument.
#pragma once

#include "core/append.h"
#include "plan/settings.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

/// How a plan's arrays are laid out, beyond their `Shape`.
struct Form {
  std::optional<int64_t> sequence_tokens;  ///< of q, if that is [batch, seq, ...]
  bool has_packed_caches = false;
  bool has_empty_pages = false;

  friend bool operator==(const Form&, const Form&) = default;
};

/// What a plan is made for.
struct Purpose {
  plan::Settings settings;  ///< without the cost model and the limits
  Form form;
  Device device;
  int64_t q_tokens = 0;

  friend bool operator==(const Purpose&, const Purpose&) = default;
};

Purpose check_plan(const Inputs& inputs, const Batch& batch, const PlanOptions& options);

struct Run {
  Problem problem;
  std::optional<AppendProblem> append;
};

/// `requests` is the planned batch's size, unless a graph may change it. A run may write nothing
/// but its outputs, its `workspace`, and what it appends.
Run check_run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
              const Purpose& purpose, std::optional<int64_t> requests,
              const std::optional<Buffer>& workspace);

MergeProblem check_merge(const View& outs, const View& lses, const Outputs& outputs);

}  // namespace trunkline::api
