// The backward pass for Ampere and later, with cp.async for its loads and mma.sync for its
// products.
#include "cuda/backward/launch.cuh"
#include "cuda/kernels.h"
#include "cuda/pipeline/mma_products.cuh"

namespace trunkline::cuda::sm80 {
namespace {

using namespace gradient;

template <class T, class Config>
class WarpProducts {
 public:
  TL_DEVICE WarpProducts(const PassParams& /*params*/, const gradient::Tiles<Config>& shared,
                         int warp)
      : shared_(shared), warp_(warp) {}

  /// S = Q K^T and dP = dO V^T, or their transposes
  TL_DEVICE void find_scores(float (&s)[Config::kPassingRows / 2],
                             float (&d_p)[Config::kPassingRows / 2], int stage) const {
    find_dots(s, stage, 0);
    find_dots(d_p, stage, 1);
  }

  /// dQ += dS K; or dK += dS^T Q and dV += P^T dO
  TL_DEVICE void add(Gradients<Config>& gradients, const Weights<Config>& weights, int stage,
                     uint32_t /*step*/, const Share<Config>& /*share*/,
                     const Walk<Config>& /*walk*/) const {
    const uint32_t place = Mma::rows_place(0, lane_index()) +
                           Config::first_column(warp_ / kGroupWarps) * Config::kPassingRows;
    Mma::add_values(gradients.first, weights.d_s, shared_.passing[stage][0], place);
    if constexpr (Config::kOwnsKeys) {
      Mma::add_values(gradients.second, weights.p, shared_.passing[stage][1], place);
    }
  }

  TL_DEVICE static void finish(uint32_t /*steps*/) {}

 private:
  static_assert(sizeof(typename Config::Memory) <= kSharedBytes);
  using Mma = MmaProducts<T, Config::kPassingRows>;

  TL_DEVICE void find_dots(float (&dots)[Config::kPassingRows / 2], int stage, int operand) const {
#pragma unroll
    for (int i = 0; i < Config::kPassingRows / 2; ++i) dots[i] = 0;
    Mma::add_scores(dots, shared_.own[operand][Config::own_tile(warp_ / kGroupWarps)],
                    Mma::rows_place(warp_ % kGroupWarps * kWarpRows, lane_index()),
                    shared_.passing[stage][operand], Mma::keys_place(0, lane_index()));
  }

  const gradient::Tiles<Config>& shared_;
  int warp_;
};

/// A tile has 8 KiB, so that two stages fit the 99 KiB that the smallest of these GPUs give a
/// block.
template <Side kSide, int kDim>
struct OnAmpere : Geometry<kSide, kDim, 4096 / kDim, kDim == 64 ? 4 : 2> {
  using Params = PassParams;
  using Memory = gradient::Tiles<OnAmpere>;
  template <class T>
  using Products = WarpProducts<T, OnAmpere>;

  TL_DEVICE static bool has_boxes(const Params& /*params*/) { return false; }
  template <class... Arguments>
  TL_DEVICE static void load_box(const Arguments&... /*arguments*/) {}
  TL_DEVICE static void publish_stores() {}
};

void run(const BackwardJob& job, cudaStream_t stream) {
  launch_both_sides<OnAmpere>(pass_params(job), stream);
}

}  // namespace

const BackwardKernel kBackward{[](const BackwardProblem&) { return false; }, run};

}  // namespace trunkline::cuda::sm80
