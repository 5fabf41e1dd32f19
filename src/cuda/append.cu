#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

template <class From, class To>
__global__ void __launch_bounds__(WarpPerVector::kThreads)
    append(const __grid_constant__ AppendProblem problem) {
  constexpr int kPerLane = WarpPerVector::kPerLane;
  const int64_t token = WarpPerVector::index() / problem.heads;
  const int64_t head = WarpPerVector::index() % problem.heads;
  if (token >= problem.tokens) return;
  const int64_t slot = problem.slots.at(token);
  if (slot < 0 || slot >= problem.pages * problem.page_size) return;

  const auto write = [&](const AppendProblem::Side& side) {
    const auto* from = side.from.at<const From>(token, head);
    auto* to = side.to.at<To>(slot / problem.page_size, slot % problem.page_size, head);
    WarpPerVector::for_each_packet(side.dim, [&](int first) {
      const int count = side.dim - first;
      const auto given = Packet<From, kPerLane>::load(from + first, count);
      if constexpr (std::is_same_v<From, To>) {
        given.store(to + first, count);
      } else {
        Packet<To, kPerLane>::round({given[0], given[1], given[2], given[3]})
            .store(to + first, count);
      }
    });
  };
  write(problem.k);
  write(problem.v);
}

}  // namespace

void launch_append(const AppendProblem& problem, cudaStream_t stream) {
  const auto kernel = with_element(problem.from_dtype, [&](auto from) {
    using From = decltype(from);
    return with_element(problem.to_dtype, [](auto to) { return &append<From, decltype(to)>; });
  });
  launch(kernel, {WarpPerVector::blocks(problem.tokens * problem.heads), WarpPerVector::kThreads},
         stream, problem);
}

}  // namespace trunkline::cuda
