// The launches. Each expects its device to be current.
#pragma once

#include "core/work.h"
#include "cuda/runtime.h"
#include "plan/cost_model.h"

namespace trunkline::cuda {

namespace sm90 {

/// Once per device and shape, before `attend`.
void prepare(const Shape& shape);
plan::CostModel cost_model(const Shape& shape, const Hardware& hardware);
void attend(const Job& job, cudaStream_t stream);

}  // namespace sm90

/// Writes the rows that `attend`, just before it on the stream, left as several states or none.
void launch_merge(const Job& job, cudaStream_t stream);
void launch_merge(const MergeProblem& problem, cudaStream_t stream);
void launch_append(const AppendProblem& problem, cudaStream_t stream);

}  // namespace trunkline::cuda
