// The main kernel for Hopper: the pipeline, with TMA for its loads and wgmma for its wide loop.
#include "cuda/pipeline/latent_mma_loop.cuh"
#include "cuda/pipeline/launch.cuh"
#include "cuda/pipeline/roles.cuh"
#include "cuda/sm90/boxes.cuh"
#include "cuda/sm90/fp8_loop.cuh"
#include "cuda/sm90/latent_wgmma_loop.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/wgmma_loop.cuh"

namespace trunkline::cuda::sm90 {
namespace {

/// The block starts with 168 for each thread, and its three groups divide those anew.
template <class Config>
constexpr int kMathRegisters = Config::kDim == 256 && !Config::kIsLatent ? 224 : 216;
template <class Config>
constexpr int kLoaderRegisters = 3 * 168 - 2 * kMathRegisters<Config>;

template <class Geometry>
struct OnHopper : Geometry {
  using Params = sm90::Params;
  using Boxes = sm90::Boxes<Geometry::kRows / kStripRows>;

  TL_INLINE static constexpr int stages(const Params& /*params*/) { return Geometry::kMaxStages; }

  /// An arrival does not wait for ldmatrix, so without this TMA could overwrite what it is reading.
  TL_DEVICE static void finish_reading() { ptx::fence_async_proxy(); }
};

template <int kDim>
struct Separate : OnHopper<SeparateGeometry<kDim, kDim <= 128 ? 128 : 64, kDim <= 192 ? 3 : 2, 2>> {
};

template <int kDim>
struct Latent : OnHopper<LatentGeometry<kDim, 32, kDim <= 256 ? 6 : 4, true>> {
  using Relay = WeightRelay<32>;
};

/// As 16-bit columns, its rows are half as wide. V's tile has room for its transpose too.
struct AllFp8 : OnHopper<SeparateGeometry<kFp8Dim / 2, kFp8Tokens, 3, 2>> {
  static constexpr bool kMultipliesFp8 = true;
  static constexpr int kDim = kFp8Dim;
  using VTile = Tile<kFp8Tokens, kFp8Dim>;

  TL_DEVICE static void transpose(VTile& tile) { transpose_values(tile); }
};

/// Narrower heads are bound by the softmax, and wider ones lack the registers for a tile's sums.
template <class Visit>
auto with_hopper_config(const Shape& shape, Visit visit) {
  const int dim = greater(shape.qk_dim, shape.v_dim);
  const bool suits_fp8 =
      shape.q_dtype == DType::float8_e4m3 && !shape.latent && dim > kFp8Dim / 2 && dim <= kFp8Dim;
  return suits_fp8 ? visit(AllFp8{}) : with_config<Separate, Latent>(shape, visit);
}

template <class T, class Config>
TL_DEVICE void attend_part(const Params& params, Feed<Config>& feed, uint32_t thread) {
  if constexpr (Config::kMultipliesFp8) {
    Fp8Loop<Config>(params, feed, thread).run();
  } else if constexpr (!Config::kIsLatent) {
    attend_separate<T, WgmmaLoop<T, Config>>(params, feed, thread);
  } else if (feed.is_narrow()) {
    LatentMmaLoop<T, Config>(feed, thread).run(params);
  } else if (feed.group() == 0) {
    LatentLeader<T, Config>(params, feed, thread).run();
  } else {
    LatentFollower<T, Config>(params, feed, thread).run();
  }
}

template <class T, class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attend_kernel(const __grid_constant__ Params params) {
  auto& shared = *static_cast<Shared<Config>*>(ptx::dynamic_shared());
  shared.init_barriers(ptx::thread_index());
  if (ptx::thread_index() == kWarpSize && params.has_maps) {
    ptx::prefetch(params.k_map);
    ptx::prefetch(params.v_map);
  }
  follow_prior_kernel();
  const Range items = own_items(params.job);
  if (!has_work(params.job, items)) return;
  ptx::fence_async_proxy();
  ptx::sync_block();

  const int warp = warp_index();
  if (warp >= kGroupWarps) {
    ptx::grow_registers<kMathRegisters<Config>>();
    do_math(params, shared, warp, [&](Feed<Config>& feed, uint32_t thread) TL_LAMBDA {
      attend_part<T>(params, feed, thread);
    });
  } else {
    ptx::shrink_registers<kLoaderRegisters<Config>>();
    do_loads<T>(params, shared, items, warp);
  }
}

template <class Config>
auto* kernel_for(const Shape& shape) {
  static_assert(sizeof(Shared<Config>) <= kSharedBytes);
  if constexpr (!Config::kMultipliesFp8) {
    if (shape.out_dtype() == DType::float16) return attend_kernel<Fp16, Config>;
  }
  return attend_kernel<Bf16, Config>;
}

plan::CostModel prepare(const Shape& shape, const Hardware& hardware) {
  return with_hopper_config(shape, [&]<class Chosen>(Chosen) {
    allow_shared_bytes(kernel_for<Chosen>(shape), sizeof(Shared<Chosen>));
    return cost_model<Chosen>(shape, hardware,
                              {.narrow_flops_per_ns = 2000,
                               .wide_flops_per_ns = Chosen::kMultipliesFp8 ? 7000 : 4700,
                               .bytes_per_ns = 55,
                               .wide_row_multiple = kGroupRows});
  });
}

void attend(const Job& job, const Hardware& hardware, cudaStream_t stream) {
  Params params{block_params(job), false, {}, {}};
  const Problem& problem = params.job.problem;
  const Shape& shape = problem.shape;
  const auto describe = [&](CUtensorMap& map, const PagedArray& cache, int columns) {
    return describe_boxes(map, cache, {columns, shape.page_size, shape.cache_heads(), shape.pages});
  };
  params.has_maps = params.kv_aligned && describe(params.k_map, problem.k, params.k_columns) &&
                    describe(params.v_map, problem.v, params.v_columns);

  with_hopper_config(shape, [&]<class Chosen>(Chosen) {
    launch(kernel_for<Chosen>(shape),
           {hardware.sms, Chosen::kThreads, sizeof(Shared<Chosen>), hardware.starts_early}, stream,
           params);
  });
}

}  // namespace

const AttendKernel kKernel{"sm90", prepare, attend, &kBackward};

}  // namespace trunkline::cuda::sm90
