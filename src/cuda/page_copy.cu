#include <algorithm>

#include "cuda/elements.cuh"
#include "cuda/kernels.h"

namespace trunkline::cuda {
namespace {

constexpr int kThreads = 256;

/// The moves travel as the kernel's arguments, so nothing has to be uploaded or waited for.
struct Moves {
  static constexpr int kMost = 256;

  PageMemory to;
  PageMemory from;
  PageMove moves[kMost];
};

/// One block for each move and layer.
__global__ void __launch_bounds__(kThreads, 4) move_pages(const __grid_constant__ Moves job) {
  using Bytes = Packet<uint32_t, 4>;
  const int64_t layer = ptx::block_index() % job.to.layers;
  const PageMove move = job.moves[ptx::block_index() / job.to.layers];
  auto* to = reinterpret_cast<Bytes*>(job.to.at(layer, move.to));
  const auto* from = reinterpret_cast<const Bytes*>(job.from.at(layer, move.from));
  const auto count = static_cast<int64_t>(job.to.page_bytes / sizeof(Bytes));
  for (int64_t i = ptx::thread_index(); i < count; i += kThreads) to[i] = from[i];
}

}  // namespace

void launch_page_moves(const PageMemory& to, const PageMemory& from,
                       std::span<const PageMove> moves, cudaStream_t stream) {
  while (!moves.empty()) {
    const auto some = moves.first(std::min<size_t>(moves.size(), Moves::kMost));
    Moves job{to, from, {}};
    std::ranges::copy(some, job.moves);
    launch(move_pages, {std::ssize(some) * to.layers, kThreads}, stream, job);
    moves = moves.subspan(some.size());
  }
}

}  // namespace trunkline::cuda
