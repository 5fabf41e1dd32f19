// The planner's three stages, as kernels. Their launches depend only on the shapes of the batch.
#include "cuda/block_executor.cuh"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

constexpr int kThreads = 512;
constexpr int kArrangeThreads = 384;  // which leaves each the registers that it needs

struct Params {
  plan::BatchArrays batch;
  plan::Settings settings;
  PlanMemory memory;
  uint32_t shared_bytes;

  TL_DEVICE BlockExecutor executor() const {
    return {memory.kept, shared_bytes, memory.scratch, memory.scratch_bytes};
  }
};

__global__ void __launch_bounds__(kThreads, 1)
    survey_kernel(const __grid_constant__ Params params) {
  follow_prior_kernel();
  BlockExecutor exec = params.executor();
  const plan::Requests requests = plan::survey(exec, params.batch, params.settings);
  if (ptx::thread_index() == 0) params.memory.planned->requests = requests;
}

__global__ void __launch_bounds__(kThreads, 2) table_kernel(const __grid_constant__ Params params) {
  follow_prior_kernel();
  RowSteps exec;
  const plan::Requests requests = params.memory.planned->requests;
  for (int32_t rank = ptx::block_index(); rank < requests.count; rank += ptx::block_count()) {
    plan::read_row(exec, params.batch, requests, rank, params.settings);
  }
}

__global__ void __launch_bounds__(kArrangeThreads, 1)
    arrange_kernel(const __grid_constant__ Params params) {
  follow_prior_kernel();
  BlockExecutor exec = params.executor();
  plan::Requests requests = params.memory.planned->requests;
  plan::set_aside_bad_rows(exec, params.batch, requests);
  plan::Planned planned = plan::arrange(exec, requests, params.settings);

  const plan::Node* nodes = planned.forest.nodes;
  planned.forest = {.nodes = params.memory.nodes, .size = planned.forest.size};
  if (ptx::thread_index() == 0) *params.memory.planned = planned;
  exec.for_each(planned.forest.node_count(), [&](int32_t i) { params.memory.nodes[i] = nodes[i]; });
}

}  // namespace

void prepare_planner(const Hardware& hardware) {
  allow_shared_bytes(survey_kernel, hardware.shared_bytes);
  allow_shared_bytes(arrange_kernel, hardware.shared_bytes);
}

void launch_planner(const plan::BatchArrays& batch, const plan::Settings& settings,
                    const PlanMemory& memory, const Hardware& hardware, cudaStream_t stream) {
  // Shared memory that cannot be needed is better left to the L1 cache.
  const size_t shared_bytes =
      lesser<size_t>(hardware.shared_bytes, BlockSteps::kSharedBytes + memory.scratch_bytes);
  const Params params{batch, settings, memory, static_cast<uint32_t>(shared_bytes)};

  // As few threads for a row as can have all its entries in flight.
  const int64_t width = batch.table_entries() / greater(batch.size, 1);
  const auto row_threads = static_cast<int>(
      clamped<int64_t>(round_up(width / RowSteps::kInFlight, kWarpSize), kWarpSize, kThreads));
  const Launch over_rows{clamped(batch.size, 1, hardware.sms * 1024 / row_threads), row_threads,
                         BlockSteps::kSharedBytes, hardware.starts_early};

  launch(survey_kernel, {1, kThreads, shared_bytes, hardware.starts_early}, stream, params);
  launch(table_kernel, over_rows, stream, params);
  launch(arrange_kernel, {1, kArrangeThreads, shared_bytes, hardware.starts_early}, stream, params);
}

}  // namespace trunkline::cuda
