// From the caller's views to the engine's problems. Nothing past here checks an argument.
#pragma once

#include "core/mask.h"
#include "core/problem.h"
#include "trunkline/trunkline.h"

namespace trunkline::api {

Shape check_shape(const Inputs& inputs);
Mask check_options(const PlanOptions& options);

/// `inputs` must have `shape`, `query_tokens` and `device`, which are the plan's.
Problem check_run(const Inputs& inputs, const Outputs& outputs, const RunOptions& options,
                  const Shape& shape, int64_t query_tokens, Device device);

MergeProblem check_merge(const View& outs, const View& lses, const Outputs& outputs);

AppendProblem check_append(const View& k, const View& v, const MutableView& k_cache,
                           const MutableView& v_cache, const View& slots);

}  // namespace trunkline::api
