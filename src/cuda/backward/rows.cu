// The small kernels before and after the backward pass's products.
#include "cuda/backward/job.h"
#include "cuda/elements.cuh"
#include "plan/sequences.h"

namespace trunkline::cuda {
namespace {

constexpr int kThreads = WarpPerVector::kThreads;

struct BatchReading {
  plan::BatchArrays batch;
  int32_t q_tokens;
  bool* is_valid;
  Sequence* sequences;
};

/// One block. Later kernels use only what this one has checked, whatever becomes of the batch.
__global__ void __launch_bounds__(kThreads) read_batch(const __grid_constant__ BatchReading job) {
  bool is_bad = false;
  for (int32_t i = ptx::thread_index(); i < job.batch.size; i += kThreads) {
    plan::Request request{};
    const bool is_faulty = plan::place(request, job.batch, i).exists();
    const Range queries = request.queries;
    is_bad = is_bad || is_faulty || queries.end < queries.begin || queries.end > job.q_tokens ||
             (i == 0 ? queries.begin != 0 : queries.begin < 0);
    job.sequences[i] = is_bad ? Sequence{} : plan::sequence_of(request, job.batch);
  }
  ptx::sync_block();
  for (int32_t i = ptx::thread_index() + 1; i < job.batch.size; i += kThreads) {
    const Sequence before = job.sequences[i - 1];
    const Sequence own = job.sequences[i];
    is_bad = is_bad || own.queries.begin < before.queries.end || own.keys.begin < before.keys.end;
  }
  is_bad = ptx::sync_block_any(is_bad);
  if (ptx::thread_index() == 0) *job.is_valid = !is_bad;
}

template <Range Sequence::*kSide>
TL_DEVICE bool is_in_a_sequence(const BackwardJob& job, int32_t token) {
  const auto of = [&](int32_t i) { return job.sequences[i].*kSide; };
  const int32_t i = first_where({0, job.requests}, [&](int32_t at) { return of(at).end > token; });
  return i < job.requests && of(i).begin <= token;
}

template <class T>
TL_DEVICE void fill(const TokenArray& array, int32_t token, int heads, int dim, float value) {
  const auto pair = Packet<T, 2>::round({value, value});
  for (int head = 0; head < heads; ++head) {
    for (int i = 2 * lane_index(); i < dim; i += 2 * kWarpSize) {
      pair.store(array.at<T>(token, head) + i, 2);
    }
  }
}

/// Eight lanes take a head, so that four heads' loads are in flight at once.
template <class T>
TL_DEVICE void find_terms(const BackwardJob& job, int32_t token) {
  constexpr int kHeadLanes = 8;
  using Piece = Packet<T, 8>;
  const BackwardProblem& problem = job.problem;
  for (int first = 0; first < problem.shape.q_heads; first += kWarpSize / kHeadLanes) {
    const int head = lesser(first + lane_index() / kHeadLanes, problem.shape.q_heads - 1);
    float dot = 0;
    for (int i = lane_index() % kHeadLanes * 8; i < problem.shape.v_dim; i += kHeadLanes * 8) {
      const Piece out = Piece::load(problem.out.at<const T>(token, head) + i, 8);
      const Piece d_out = Piece::load(problem.d_out.at<const T>(token, head) + i, 8);
#pragma unroll
      for (int j = 0; j < 8; ++j) dot += out[j] * d_out[j];
    }
#pragma unroll
    for (int distance = 1; distance < kHeadLanes; distance *= 2) {
      dot += ptx::shuffle_xor(dot, distance);
    }
    if (lane_index() % kHeadLanes == 0) {
      job.terms[job.row_index(token, head)] = problem.terms(token, head, dot);
    }
  }
}

/// A warp for each token of q, and then for each of K.
template <class T>
__global__ void __launch_bounds__(kThreads) start_tokens(const __grid_constant__ BackwardJob job) {
  const BackwardProblem& problem = job.problem;
  const Shape& shape = problem.shape;
  const bool is_valid = *job.is_valid;
  const float nothing = is_valid ? 0 : kNan;
  auto token = static_cast<int32_t>(WarpPerVector::index());
  if (token >= problem.q_tokens.count) {
    token -= problem.q_tokens.count;
    if (token >= problem.k_tokens.count) return;
    if (is_valid && is_in_a_sequence<&Sequence::keys>(job, token)) return;
    fill<T>(problem.d_k, token, shape.kv_heads, shape.qk_dim, nothing);
    return fill<T>(problem.d_v, token, shape.kv_heads, shape.v_dim, nothing);
  }
  for (int head = 0; head < shape.q_heads && job.d_q_sums != nullptr; ++head) {
    auto* sums = job.d_q_sums + job.row_index(token, head) * kSummedDim;
    reinterpret_cast<Packet<float, 4>*>(sums)[lane_index()] = {
        {nothing, nothing, nothing, nothing}};
  }
  if (is_valid && is_in_a_sequence<&Sequence::queries>(job, token))
    return find_terms<T>(job, token);
  fill<T>(problem.d_q, token, shape.q_heads, shape.qk_dim, nothing);
  for (int head = lane_index(); head < shape.q_heads; head += kWarpSize) {
    job.terms[job.row_index(token, head)] = {.delta = nothing};
  }
}

/// A warp for each token and head.
template <class T>
__global__ void __launch_bounds__(kThreads) write_d_q(const __grid_constant__ BackwardJob job) {
  const BackwardProblem& problem = job.problem;
  const auto row = static_cast<uint32_t>(WarpPerVector::index());
  const auto head = static_cast<int32_t>(row / problem.q_tokens.count);
  if (head >= problem.shape.q_heads) return;
  const auto sums = reinterpret_cast<const Packet<float, 4>*>(
      job.d_q_sums + int64_t{row} * kSummedDim)[lane_index()];
  T* to = problem.d_q.at<T>(row % problem.q_tokens.count, head);
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int column = lane_index() / 4 * 16 + half * 8 + lane_index() % 4 * 2;
    const auto pair = Packet<T, 2>::round(
        {sums[2 * half] * problem.scale(), sums[2 * half + 1] * problem.scale()});
    if (column < problem.shape.qk_dim) pair.store(to + column, 2);
  }
}

/// A block for each head, which sums in a fixed order.
__global__ void __launch_bounds__(kThreads) sum_sinks(const __grid_constant__ BackwardJob job) {
  const BackwardProblem& problem = job.problem;
  const int head = ptx::block_index();
  const float logit = problem.ending.sink_logit(head);
  float sum = *job.is_valid ? 0 : kNan;
  for (int32_t token = ptx::thread_index(); token < problem.q_tokens.count; token += kThreads) {
    sum += job.terms[job.row_index(token, head)].for_sink(logit);
  }
  for (int distance = 1; distance < kWarpSize; distance *= 2)
    sum += ptx::shuffle_xor(sum, distance);
  auto* of_warp = static_cast<float*>(ptx::dynamic_shared());
  if (lane_index() == 0) of_warp[ptx::thread_index() / kWarpSize] = sum;
  ptx::sync_block();
  if (ptx::thread_index() != 0) return;
  for (int warp = 1; warp < WarpPerVector::kWarps; ++warp) sum += of_warp[warp];
  with_element(problem.ending.sink_dtype, [&](auto element) {
    using T = decltype(element);
    *problem.d_sink_logits.at<T>(head, 0) = Packet<T, 2>::round({sum, 0}).elements[0];
  });
}

}  // namespace

void launch_backward_start(const BackwardJob& job, const plan::BatchArrays& batch,
                           cudaStream_t stream) {
  const BackwardProblem& problem = job.problem;
  launch(read_batch, {1, kThreads}, stream,
         BatchReading{batch, problem.q_tokens.count, job.is_valid, job.sequences});
  const int64_t tokens = int64_t{problem.q_tokens.count} + problem.k_tokens.count;
  if (tokens == 0) return;
  launch(problem.shape.q_dtype == DType::bfloat16 ? start_tokens<Bf16> : start_tokens<Fp16>,
         {WarpPerVector::blocks(tokens), kThreads}, stream, job);
}

void launch_backward_end(const BackwardJob& job, cudaStream_t stream) {
  const BackwardProblem& problem = job.problem;
  if (job.d_q_sums != nullptr) {
    launch(problem.shape.q_dtype == DType::bfloat16 ? write_d_q<Bf16> : write_d_q<Fp16>,
           {WarpPerVector::blocks(job.row_index(0, problem.shape.q_heads)), kThreads}, stream, job);
  }
  if (problem.d_sink_logits.data != nullptr) {
    launch(sum_sinks, {problem.shape.q_heads, kThreads, WarpPerVector::kWarps * sizeof(float)},
           stream, job);
  }
}

}  // namespace trunkline::cuda
