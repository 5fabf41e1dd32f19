// What the host does alike for each GPU's backward kernels.
#pragma once

#include "cuda/backward/pass.cuh"

namespace trunkline::cuda::gradient {

inline PassParams pass_params(const BackwardJob& job) {
  const BackwardProblem& problem = job.problem;
  return {.job = job,
          .slots = 0,
          .heads_together = 0,
          .is_aligned = has_aligned_rows(problem.q) && has_aligned_rows(problem.d_out) &&
                        has_aligned_rows(problem.k) && has_aligned_rows(problem.v)};
}

template <class Config>
void launch_pass(typename Config::Params params, cudaStream_t stream) {
  constexpr int kMostHeadsTogether = 8;
  const BackwardProblem& problem = params.job.problem;
  const int32_t tokens = (Config::kOwnsKeys ? problem.k_tokens : problem.q_tokens).count;
  const int32_t heads = Config::kOwnsKeys ? problem.shape.kv_heads : problem.shape.q_heads;
  if (tokens == 0 || params.job.requests == 0) return;
  params.slots = tokens / Config::kOwnRows + params.job.requests;
  params.heads_together = kMostHeadsTogether;
  while (heads % params.heads_together != 0) --params.heads_together;

  auto* kernel = problem.shape.q_dtype == DType::bfloat16 ? pass_kernel<Bf16, Config>
                                                          : pass_kernel<Fp16, Config>;
  constexpr size_t kBytes = sizeof(typename Config::Memory);
  allow_shared_bytes(kernel, kBytes);
  launch(kernel, {int64_t{params.slots} * heads, kThreads, kBytes}, stream, params);
}

/// One pass for dK and dV, and one for dQ. Nothing is summed between blocks, so the bits are fixed.
template <template <Side, int> class Config, class Params>
void launch_both_sides(const Params& params, cudaStream_t stream) {
  const auto launch_for = [&]<int kDim>(std::integral_constant<int, kDim>) {
    launch_pass<Config<Side::keys, kDim>>(params, stream);
    launch_pass<Config<Side::queries, kDim>>(params, stream);
  };
  const Shape& shape = params.job.problem.shape;
  const int dim = greater(shape.qk_dim, shape.v_dim);
  if (dim <= 64) return launch_for(std::integral_constant<int, 64>{});
  if (dim <= 128) return launch_for(std::integral_constant<int, 128>{});
  launch_for(std::integral_constant<int, 256>{});
}

}  // namespace trunkline::cuda::gradient
