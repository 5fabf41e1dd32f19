// The launches. Each expects its device to be current.
#pragma once

#include <span>

#include "core/append.h"
#include "core/page_copy.h"
#include "cuda/backward/job.h"
#include "cuda/plan_memory.h"
#include "cuda/runtime.h"

namespace trunkline::cuda {

/// The main kernel, for one family of GPUs.
struct AttendKernel {
  const char* name;
  /// Once per device and shape, before `attend`.
  plan::CostModel (*prepare)(const Shape& shape, const Hardware& hardware);
  void (*attend)(const Job& job, const Hardware& hardware, cudaStream_t stream);
  const BackwardKernel* backward;
};

namespace sm80 {
/// What the smallest of these GPUs give a block.
constexpr int kSharedBytes = 99 * 1024;
extern const AttendKernel kKernel;
}  // namespace sm80

namespace sm90 {
constexpr int kSharedBytes = 227 * 1024;
extern const AttendKernel kKernel;
}  // namespace sm90

/// Once per device, before `launch_planner`.
void prepare_planner(const Hardware& hardware);
void launch_planner(const plan::BatchArrays& batch, const plan::Settings& settings,
                    const PlanMemory& memory, const Hardware& hardware, cudaStream_t stream);

/// Writes the rows that `attend`, just before it on the stream, left unwritten.
void launch_merge(const Job& job, const Hardware& hardware, cudaStream_t stream);
void launch_merge(const MergeProblem& problem, cudaStream_t stream);
void launch_append(const AppendProblem& problem, cudaStream_t stream);
void launch_page_moves(const PageMemory& to, const PageMemory& from,
                       std::span<const PageMove> moves, cudaStream_t stream);

}  // namespace trunkline::cuda
