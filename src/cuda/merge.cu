#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

constexpr int kPerLane = WarpPerVector::kPerLane;
constexpr int kSmallBatch = 4;
constexpr int kLargeBatch = 16;

TL_DEVICE int take_lowest_bit(uint32_t& bits) {
  const int lowest = ptx::count_bits(~bits & (bits - 1));
  bits &= bits - 1;
  return lowest;
}

/// Merges this lane's `count` columns from `first`. Each lane fetches one state's softmax, and the
/// vectors of those that are not empty come kBatch at a time.
template <int kBatch, class States>
TL_DEVICE Softmax add_up(const States& states, int first, int count, float (&sum)[kPerLane]) {
  using Part = Packet<typename States::Element, kPerLane>;
  Softmax total = states.start();
  for (int64_t base = 0; base < states.count(); base += kWarpSize) {
    Softmax own;
    if (base + lane_index() < states.count()) own = states.softmax(base + lane_index());
    uint32_t to_load = ptx::ballot(!own.empty());
    while (to_load != 0) {
      uint32_t to_add = to_load;
      Part parts[kBatch] = {};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (to_load == 0) break;
        const auto* from = states.vector(base + take_lowest_bit(to_load)) + first;
        if (count <= 0) continue;
        parts[i] =
            States::kIsAligned ? *reinterpret_cast<const Part*>(from) : Part::load(from, count);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (to_add == 0) break;
        const int lane = take_lowest_bit(to_add);
        const Blend blend =
            total.add({ptx::shuffle(own.max, lane), ptx::shuffle(own.sum, lane)}, states.unit());
#pragma unroll
        for (int j = 0; j < kPerLane; ++j) sum[j] = blend(sum[j], parts[i][j]);
      }
    }
  }
  return total;
}

/// One warp merges the states of one token and head.
template <int kBatch, class States>
TL_DEVICE void merge(const States& states, const Result& result, int64_t token, int64_t head,
                     int dim) {
  for (int base = 0; base < dim; base += kWarpSize * kPerLane) {
    const int first = base + lane_index() * kPerLane;
    float sum[kPerLane] = {};
    const Finished finished = states.finish(add_up<kBatch>(states, first, dim - first, sum));
#pragma unroll
    for (float& value : sum) value = finished.factor == 0 ? 0.0F : value * finished.factor;
    with_element(result.dtype, [&](auto element) {
      using T = decltype(element);
      Packet<T, kPerLane>::round(sum).store(result.out.at<T>(token, head) + first, dim - first);
    });
    if (first == 0 && result.lse.data != nullptr) {
      *result.lse.at<float>(token, head) = finished.lse();
    }
  }
}

template <int kBatch>
__global__ void __launch_bounds__(WarpPerVector::kThreads, kBatch == kSmallBatch ? 4 : 2)
    merge_stored(const __grid_constant__ Job job) {
  const Shape& shape = job.problem.shape;
  const uint32_t heads = shape.q_heads;
  const uint32_t vectors = job.needs_no_merge() ? 0 : job.rows_for_merge() * heads;
  const auto first = static_cast<uint32_t>(WarpPerVector::index());
  if (first == 0 && job.q_is_short()) job.work.tally->short_q = job.problem.tokens;

  // The plan is older than the kernel ahead, so the first rows can be read while that runs. Each
  // lane looks at one, since beside a prefill nearly all have been written.
  const uint32_t warps = ptx::block_count() * WarpPerVector::kWarps;
  for (uint32_t base = first; base < vectors; base += kWarpSize * warps) {
    const uint32_t own = base + lane_index() * warps;
    uint32_t wanted = ptx::ballot(
        own < vectors && job.row_for_merge(static_cast<int32_t>(own / heads)).is_left_to_merge());
    while (wanted != 0) {
      const uint32_t i = base + take_lowest_bit(wanted) * warps;
      const Row row = job.row_for_merge(static_cast<int32_t>(i / heads));
      follow_prior_kernel();
      const auto head = static_cast<int32_t>(i % heads);
      merge<kBatch>(StoredStates{job, row, head}, job.problem.result, row.token, head, shape.v_dim);
    }
  }
  // Even a warp with nothing to do waits: what follows on the stream waits only for this kernel.
  follow_prior_kernel();
  if (first == 0) job.work.tally->taken = 0;
}

template <class T>
__global__ void __launch_bounds__(WarpPerVector::kThreads, 2)
    merge_given(const __grid_constant__ MergeProblem problem) {
  const int64_t token = WarpPerVector::index() / problem.heads;
  const int64_t head = WarpPerVector::index() % problem.heads;
  if (token >= problem.tokens) return;
  merge<kSmallBatch>(GivenStates<T>{problem, token, head}, problem.result, token, head,
                     problem.dim);
}

}  // namespace

void launch_merge(const Job& job, const Hardware& hardware, cudaStream_t stream) {
  const int64_t blocks =
      WarpPerVector::blocks(int64_t{job.problem.tokens} * job.problem.shape.q_heads);
  // Many vectors need many warps per SM. Few are cut into many states, and need many loads per
  // warp.
  const bool has_few_vectors = blocks <= 2 * int64_t{hardware.sms};
  launch(has_few_vectors ? merge_stored<kLargeBatch> : merge_stored<kSmallBatch>,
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
