// The CPU's backward pass: its threads and their memory.
#include <algorithm>
#include <cstring>
#include <vector>

#include "cpu/backend.h"
#include "cpu/backward_tasks.h"
#include "cpu/dispatch.h"

namespace trunkline::cpu {
namespace {

/// Those that have any token, with the most keys first.
std::vector<int32_t> order_requests(std::span<const Sequence> sequences) {
  std::vector<int32_t> requests;
  for (int32_t i = 0; i < std::ssize(sequences); ++i) {
    if (!sequences[i].queries.empty() || !sequences[i].keys.empty()) requests.push_back(i);
  }
  std::ranges::stable_sort(requests, std::greater{},
                           [&](int32_t i) { return sequences[i].keys.size(); });
  return requests;
}

int count_threads(const BackwardPass& pass, std::span<const int32_t> requests) {
  constexpr double kScoresPerThread = 1 << 12;
  constexpr double kSetUp = 8;  // laying out a row or a key costs about as much as this many scores
  const Shape& shape = pass.problem.shape;
  double scores = 0;
  double tasks = 0;
  for (const int32_t request : requests) {
    const auto [queries, keys] = pass.sequences[request];
    scores += (queries.size() + kSetUp) * (keys.size() + kSetUp) * shape.q_heads;
    tasks += 1.0 * pass.count_tasks(request) * shape.kv_heads;
  }
  return static_cast<int>(
      std::clamp<double>(std::min(scores / kScoresPerThread, tasks), 1, thread_limit()));
}

/// The tokens between sequences i - 1 and i belong to neither.
void clear_gaps_before(int64_t i, const BackwardProblem& problem,
                       std::span<const Sequence> sequences) {
  const Shape& shape = problem.shape;
  const auto clear = [&](const TokenArray& array, Range Sequence::*side, int32_t tokens,
                         int32_t heads, int32_t dim) {
    const int size = size_of(shape.q_dtype);
    const int32_t end = i == std::ssize(sequences) ? tokens : (sequences[i].*side).begin;
    for (int32_t token = i == 0 ? 0 : (sequences[i - 1].*side).end; token < end; ++token) {
      for (int32_t head = 0; head < heads; ++head) {
        std::memset(static_cast<std::byte*>(array.data) + array.offset(token, head) * size, 0,
                    dim * size);
      }
    }
  };
  clear(problem.d_q, &Sequence::queries, problem.q_tokens.count, shape.q_heads, shape.qk_dim);
  clear(problem.d_k, &Sequence::keys, problem.k_tokens.count, shape.kv_heads, shape.qk_dim);
  clear(problem.d_v, &Sequence::keys, problem.k_tokens.count, shape.kv_heads, shape.v_dim);
}

}  // namespace

void backward(const BackwardProblem& problem, std::span<const Sequence> sequences) {
  const BackwardKernels& kernels = *current_isa().kernels->backward;
  const bool has_sinks = problem.d_sink_logits.data != nullptr;
  std::vector<RowTerms> terms(has_sinks ? size_t{1} * problem.q_tokens.count * problem.shape.q_heads
                                        : 0);
  const BackwardPass pass{problem, sequences, kernels, has_sinks ? terms.data() : nullptr};

  std::vector<int32_t> requests = order_requests(sequences);
  const int threads = count_threads(pass, requests);
  const auto first_short =
      std::stable_partition(requests.begin(), requests.end(),
                            [&](int32_t request) { return !ShortTasks::takes(pass, request); });
  Chains chains(pass, {requests.begin(), first_short}, threads);
  ShortTasks shorts(pass, {first_short, requests.end()}, threads);

  const size_t scratch_bytes = kernels.scratch_bytes(problem.shape);
  const size_t thread_bytes = scratch_bytes + shorts.sums_bytes();
  const std::shared_ptr<void> memory = allocate(threads * thread_bytes + chains.sums_bytes());
  auto* const bytes = static_cast<std::byte*>(memory.get());

  Tickets gaps(threads);
  in_parallel(threads, [&](int thread, auto /*wait_for_all*/) {
    std::byte* scratch = bytes + thread * thread_bytes;
    chains.take_each(scratch, bytes + threads * thread_bytes);
    shorts.take_each(scratch, scratch + scratch_bytes);
    gaps.take_each([&](int64_t first) {
      for (int64_t i = first; i <= std::ssize(sequences); i += threads)
        clear_gaps_before(i, problem, sequences);
    });
  });
  if (has_sinks) kernels.sum_sinks(problem, terms.data());
}

}  // namespace trunkline::cpu
