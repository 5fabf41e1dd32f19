// From the caller's views to the engine's problems. Nothing past here checks an argument.
#pragma once

#include "core/problem.h"
#include "plan/settings.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

Shape check_shape(const Inputs& inputs);

/// Leaves the cost model and the limits to be filled in.
plan::Settings check_options(const PlanOptions& options, const Shape& shape);

/// `inputs` must have `shape` and `device`, which are the plan's.
Problem check_run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
                  const Shape& shape, Device device);

/// A run may write nothing but its outputs and its workspace.
void check_workspace_is_apart(const Buffer& workspace, const Inputs& inputs,
                              const Outputs& outputs);

MergeProblem check_merge(const View& outs, const View& lses, const Outputs& outputs);

AppendProblem check_append(const View& k, const View& v, const MutableView& k_cache,
                           const MutableView& v_cache, const View& slots);

}  // namespace trunkline::api
