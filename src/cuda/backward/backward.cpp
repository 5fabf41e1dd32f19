#include "cuda/backend.h"
#include "cuda/dispatch.h"
#include "cuda/upload.h"

namespace trunkline::cuda {

void backward(int device, const BackwardProblem& problem, const plan::BatchArrays& batch,
              Stream stream) {
  const BackwardKernel& kernel = *kernel_for(device).backward;
  const OnDevice current(device);
  auto* on = static_cast<cudaStream_t>(stream);
  const UploadedBatch uploaded(batch, problem.shape.page_size, device, on);

  const size_t rows = size_t{1} * problem.q_tokens.count * problem.shape.q_heads;
  const size_t sums_bytes = kernel.sums_d_q(problem) ? rows * kSummedDim * sizeof(float) : 0;
  const size_t terms_end = sums_bytes + rows * sizeof(RowTerms);
  const size_t sequences_end = terms_end + batch.size * sizeof(Sequence);
  const StreamMemory memory(device, sequences_end + sizeof(bool), Lifetime::one_call, on);
  const BackwardJob job{
      .problem = problem,
      .requests = batch.size,
      .is_valid = reinterpret_cast<bool*>(memory.data() + sequences_end),
      .sequences = reinterpret_cast<Sequence*>(memory.data() + terms_end),
      .terms = reinterpret_cast<RowTerms*>(memory.data() + sums_bytes),
      .d_q_sums = sums_bytes == 0 ? nullptr : reinterpret_cast<float*>(memory.data())};

  launch_backward_start(job, uploaded.arrays(), on);
  kernel.run(job, on);
  launch_backward_end(job, on);
}

}  // namespace trunkline::cuda
