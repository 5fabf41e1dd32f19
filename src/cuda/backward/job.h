// A backward pass on a GPU, and its launches. docs/kernels.md describes them.
#pragma once

#include "core/backward.h"
#include "cuda/runtime.h"
#include "plan/requests.h"

namespace trunkline::cuda {

/// The width of a row of `BackwardJob::d_q_sums`.
constexpr int kSummedDim = 128;

struct BackwardJob {
  BackwardProblem problem;
  int32_t requests = 0;
  bool* is_valid = nullptr;  ///< if the batch is not, every gradient is NaN
  Sequence* sequences = nullptr;
  RowTerms* terms = nullptr;  ///< [q_head][token]
  /// [q_head][token][kSummedDim], where blocks of keys add to dQ; otherwise null. Of each 16
  /// columns, the four that one lane holds lie together, so that one instruction adds them.
  float* d_q_sums = nullptr;

  TL_INLINE int64_t row_index(int64_t token, int64_t q_head) const {
    return q_head * problem.q_tokens.count + token;
  }
};

/// The kernels that multiply, for one family of GPUs.
struct BackwardKernel {
  bool (*sums_d_q)(const BackwardProblem& problem);
  void (*run)(const BackwardJob& job, cudaStream_t stream);
};

namespace sm80 {
extern const BackwardKernel kBackward;
}

namespace sm90 {
extern const BackwardKernel kBackward;
}

/// Fills in the sequences and the terms, and writes the gradients of tokens in no sequence.
void launch_backward_start(const BackwardJob& job, const plan::BatchArrays& batch,
                           cudaStream_t stream);

/// Writes dQ from its sums, and the sink logits' gradient, where the job has those.
void launch_backward_end(const BackwardJob& job, cudaStream_t stream);

}  // namespace trunkline::cuda
