// Making plans, from what this thread has kept of earlier ones where that saves time.
#pragma once

#include "api/checks.h"
#include "cuda/lifetime.h"
#include "plan/requests.h"

namespace trunkline::api {

std::unique_ptr<Plan::Impl> make_plan(const Purpose& purpose, const plan::BatchArrays& batch,
                                      const PlanOptions& options, cuda::Lifetime lifetime,
                                      Stream stream);

/// For a plan that is no longer needed, and may be null.
void retire_plan(std::unique_ptr<Plan::Impl> plan);

/// A GPU plan that this thread keeps for the next call too. Null if the batch is not of a kind that
/// repeats.
Plan::Impl* recent_plan(const Purpose& purpose, const plan::BatchArrays& batch,
                        const PlanOptions& options, Stream stream);

}  // namespace trunkline::api
