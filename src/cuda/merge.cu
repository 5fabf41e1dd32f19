#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

constexpr int kPerLane = WarpPerVector::kPerLane;

/// One warp merges the states of one token and head, kBatch of them in flight at a time.
template <int kBatch, class States>
TL_DEVICE void merge(const States& states, const Result& result, int64_t token, int64_t head,
                     int dim) {
  using Part = Packet<typename States::Element, kPerLane>;
  WarpPerVector::for_each_packet(dim, [&](int first) {
    const int count = States::kIsAligned ? kPerLane : dim - first;
    Merge<kBatch> rule(states);
    float sum[kPerLane] = {};
    for (int64_t base = 0; base < states.count(); base += kBatch) {
      Softmax softmaxes[kBatch];
      Part parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + i < states.count()) softmaxes[i] = states.softmax(base + i);
        if (softmaxes[i].empty()) continue;
        const auto* from = states.vector(base + i) + first;
        parts[i] =
            States::kIsAligned ? *reinterpret_cast<const Part*>(from) : Part::load(from, count);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (softmaxes[i].empty()) continue;
        const float weight = rule.add(softmaxes[i]);
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) sum[j] += weight * parts[i][j];
      }
    }
#pragma unroll
    for (float& value : sum) value *= rule.normalizer();
    with_element(result.dtype, [&](auto element) {
      using T = decltype(element);
      Packet<T, kPerLane>::round(sum).store(result.out.at<T>(token, head) + first, count);
    });
    if (first == 0 && result.lse.data != nullptr) *result.lse.at<float>(token, head) = rule.lse();
  });
}

template <int kBatch>
__global__ void __launch_bounds__(WarpPerVector::kThreads)
    merge_stored(const __grid_constant__ Job job) {
  const Shape& shape = job.problem.shape;
  const auto index = static_cast<uint32_t>(WarpPerVector::index());
  const auto row_index = static_cast<int32_t>(index / shape.q_heads);
  const auto head = static_cast<int32_t>(index % shape.q_heads);
  const Row row = job.work.rows[lesser(row_index, job.work.row_count - 1)];
  // Even a warp with nothing to do waits: what follows on the stream waits only for this kernel.
  ptx::wait_for_prior_kernel();
  if (row_index >= job.work.row_count || row.is_direct()) return;
  merge<kBatch>(StoredStates{job, row, head}, job.problem.result, row.token, head, shape.v_dim);
}

template <class T>
__global__ void __launch_bounds__(WarpPerVector::kThreads)
    merge_given(const __grid_constant__ MergeProblem problem) {
  const int64_t token = WarpPerVector::index() / problem.heads;
  const int64_t head = WarpPerVector::index() % problem.heads;
  if (token >= problem.tokens) return;
  merge<4>(GivenStates<T>{problem, token, head}, problem.result, token, head, problem.dim);
}

}  // namespace

void launch_merge(const Job& job, cudaStream_t stream) {
  // Many rows of few states need many warps per SM; few rows of many need many loads per warp.
  const bool many_states = job.work.state_count > int64_t{8} * job.work.merged_rows;
  const int64_t vectors = int64_t{job.work.row_count} * job.problem.shape.q_heads;
  launch(many_states ? merge_stored<16> : merge_stored<4>,
         {.blocks = WarpPerVector::blocks(vectors),
          .threads = WarpPerVector::kThreads,
          .starts_early = true},
         stream, job);
}

void launch_merge(const MergeProblem& problem, cudaStream_t stream) {
  const auto kernel = with_element(problem.outs_dtype,
                                   [](auto element) { return &merge_given<decltype(element)>; });
  launch(kernel, {WarpPerVector::blocks(problem.tokens * problem.heads), WarpPerVector::kThreads},
         stream, problem);
}

}  // namespace trunkline::cuda
