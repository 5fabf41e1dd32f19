// The CPU back end.
#pragma once

#include <memory>
#include <span>

#include "core/backward.h"
#include "plan/runner.h"

namespace trunkline::cpu {

std::shared_ptr<void> allocate(size_t bytes);

std::unique_ptr<plan::Runner> make_runner(const Shape& shape);
void merge(const MergeProblem& problem);
void append(const AppendProblem& problem);
void backward(const BackwardProblem& problem, std::span<const Sequence> sequences);

double measure_read_bytes_per_second(const void* memory, size_t bytes);
double measure_flops_per_second(DType dtype);

}  // namespace trunkline::cpu
