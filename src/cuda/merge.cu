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
    Softmax total = states.start();
    float sum[kPerLane] = {};
    for (int64_t base = 0; base < states.count(); base += kBatch) {
      // An empty state's vector is loaded too, so that no load waits for another.
      Softmax softmaxes[kBatch];
      Part parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (base + i >= states.count()) continue;
        softmaxes[i] = states.softmax(base + i);
        const auto* from = states.vector(base + i) + first;
        parts[i] =
            States::kIsAligned ? *reinterpret_cast<const Part*>(from) : Part::load(from, count);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (softmaxes[i].empty()) continue;
        const Blend blend = total.add(softmaxes[i], states.unit());
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) sum[j] = blend(sum[j], parts[i][j]);
      }
    }
#pragma unroll
    for (float& value : sum) value *= total.normalizer();
    with_element(result.dtype, [&](auto element) {
      using T = decltype(element);
      Packet<T, kPerLane>::round(sum).store(result.out.at<T>(token, head) + first, count);
    });
    if (first == 0 && result.lse.data != nullptr) {
      *result.lse.at<float>(token, head) = total.lse(states.unit());
    }
  });
}

template <int kBatch>
__global__ void __launch_bounds__(WarpPerVector::kThreads, kBatch <= 4 ? 4 : 1)
    merge_stored(const __grid_constant__ Job job) {
  const Shape& shape = job.problem.shape;
  const uint32_t heads = shape.q_heads;
  const uint32_t vectors = job.needs_no_merge() ? 0 : job.problem.tokens * heads;
  const auto first = static_cast<uint32_t>(WarpPerVector::index());
  if (first == 0 && job.q_is_short()) job.work.tally->short_q = job.problem.tokens;

  // The plan is older than the kernel ahead, so the first row can be read while that runs.
  for (uint32_t i = first; i < vectors; i += ptx::block_count() * WarpPerVector::kWarps) {
    const Row row = job.row_for_merge(static_cast<int32_t>(i / heads));
    if (row.is_direct()) continue;
    follow_prior_kernel();
    const auto head = static_cast<int32_t>(i % heads);
    merge<kBatch>(StoredStates{job, row, head}, job.problem.result, row.token, head, shape.v_dim);
  }
  // Even a warp with nothing to do waits: what follows on the stream waits only for this kernel.
  follow_prior_kernel();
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

void launch_merge(const Job& job, const Hardware& hardware, cudaStream_t stream) {
  const int64_t blocks =
      WarpPerVector::blocks(int64_t{job.problem.tokens} * job.problem.shape.q_heads);
  // Many vectors need many warps per SM. Few are cut into many states, and need many loads per
  // warp.
  const bool has_few_vectors = blocks <= hardware.sms;
  launch(has_few_vectors ? merge_stored<16> : merge_stored<4>,
         {.blocks = lesser(blocks, int64_t{4} * hardware.sms),
          .threads = WarpPerVector::kThreads,
          .starts_early = hardware.starts_early},
         stream, job);
}

void launch_merge(const MergeProblem& problem, cudaStream_t stream) {
  const auto kernel = with_element(problem.outs_dtype,
                                   [](auto element) { return &merge_given<decltype(element)>; });
  launch(kernel, {WarpPerVector::blocks(problem.tokens * problem.heads), WarpPerVector::kThreads},
         stream, problem);
}

}  // namespace trunkline::cuda
