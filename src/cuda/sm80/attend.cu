// The main kernel for Ampere and later: the pipeline, with cp.async for its loads and mma.sync for
// both loops.
#include "cuda/pipeline/latent_mma_loop.cuh"
#include "cuda/pipeline/launch.cuh"
#include "cuda/pipeline/roles.cuh"

namespace trunkline::cuda::sm80 {
namespace {

struct Params : BlockParams {
  int stages;
};

template <class Geometry>
struct OnAmpere : Geometry {
  using Params = sm80::Params;
  using Boxes = NoBoxes;

  TL_DEVICE static int stages(const Params& params) { return params.stages; }
  TL_DEVICE static void finish_reading() {}
};

/// A stage has at most 32 KiB, so that two fit beside Q. Warps cannot trade registers, so with two
/// math groups each thread has 168, too few for an accumulator over 128 wide.
template <int kDim>
struct Separate : OnAmpere<SeparateGeometry<kDim, kDim <= 128 ? 64 : 32, 6, kDim <= 128 ? 2 : 1>> {
};

template <int kDim>
struct Latent : OnAmpere<LatentGeometry<kDim, kDim <= 256 ? 32 : 16, 6, false>> {};

template <class T, class Config>
TL_DEVICE void attend_part(const Params& params, Feed<Config>& feed, uint32_t thread) {
  if constexpr (Config::kIsLatent) {
    LatentMmaLoop<T, Config>(feed, thread).run(params);
  } else {
    attend_separate<T, MmaLoop<T, Config, false>>(params, feed, thread);
  }
}

template <class T, class Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attend_kernel(const __grid_constant__ Params params) {
  auto& shared = *static_cast<Shared<Config>*>(ptx::dynamic_shared());
  shared.init_barriers(ptx::thread_index());
  follow_prior_kernel();
  const Range items = own_items(params.job);
  if (!has_work(params.job, items)) return;
  ptx::sync_block();

  const int warp = warp_index();
  if (warp >= kGroupWarps) {
    do_math(params, shared, warp, [&](Feed<Config>& feed, uint32_t thread) TL_LAMBDA {
      attend_part<T>(params, feed, thread);
    });
  } else {
    do_loads<T>(params, shared, items, warp);
  }
}

template <class Config>
auto* kernel_for(const Shape& shape) {
  return shape.out_dtype() == DType::bfloat16 ? attend_kernel<Bf16, Config>
                                              : attend_kernel<Fp16, Config>;
}

template <class Config>
int stages_for(const Hardware& hardware) {
  static_assert(Shared<Config>::bytes(2) <= kSharedBytes);
  for (const int stages : {6, 4, 3}) {
    if (Shared<Config>::bytes(stages) <= hardware.shared_bytes) return stages;
  }
  return 2;
}

Speeds speeds_of(const Hardware& hardware) {
  // Reading K and V from shared memory bounds the wide loop before Hopper's tensor cores do.
  if (hardware.capability / 10 == 9 || hardware.capability / 10 == 10) return {1800, 2400, 50};
  if (hardware.capability == 80) return {1100, 1600, 35};
  return {800, 1000, 30};  // with fp32 sums, these multiply at a half or a quarter of A100's rate
}

plan::CostModel prepare(const Shape& shape, const Hardware& hardware) {
  return with_config<Separate, Latent>(shape, [&]<class Chosen>(Chosen) {
    allow_shared_bytes(kernel_for<Chosen>(shape),
                       Shared<Chosen>::bytes(stages_for<Chosen>(hardware)));
    return cost_model<Chosen>(shape, hardware, speeds_of(hardware));
  });
}

void attend(const Job& job, const Hardware& hardware, cudaStream_t stream) {
  with_config<Separate, Latent>(job.problem.shape, [&]<class Chosen>(Chosen) {
    const int stages = stages_for<Chosen>(hardware);
    const size_t shared_bytes = Shared<Chosen>::bytes(stages);
    launch(kernel_for<Chosen>(job.problem.shape),
           {hardware.sms, Chosen::kThreads, shared_bytes, hardware.starts_early}, stream,
           Params{block_params(job), stages});
  });
}

}  // namespace

const AttendKernel kKernel{"sm80", prepare, attend, &kBackward};

}  // namespace trunkline::cuda::sm80
