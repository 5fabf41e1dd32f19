// The persistent Hopper kernel: one block per share of the plan. block.cuh has its outline.
#include "cuda/kernels.h"
#include "cuda/sm90/kv_loader.cuh"
#include "cuda/sm90/narrow.cuh"
#include "cuda/sm90/task_loader.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/sm90/wide.cuh"

namespace trunkline::cuda::sm90 {
namespace {

// The block starts with 168 for each thread.
constexpr int kLoaderRegisters = 56;
constexpr int kMathRegisters = 224;

template <class T, int kDim>
TL_DEVICE void do_math(const Params& params, Shared<kDim>& shared, int group, int warp) {
  const int row = warp * kWarpRows + lane_index() / 4;
  Feed<kDim> feed(params, shared, group);
  while (feed.next_task()) {
    const Task& task = feed.task();
    const int32_t spare_states = task.spare_states;
    Accumulator<T, kDim> state(task.rows[row], task.rows[row + 8]);
    if (ptx::ballot(task.narrow) != 0) {
      NarrowLoop<T, kDim>(feed, state, warp).run(params.job.problem);
    } else {
      WideLoop<T, kDim>(feed, state).run(params.job.problem);
    }
    state.store(params.job, spare_states);
  }
}

/// kDim is both head dims, padded. The loaders fill the padding with zeros.
template <class T, int kDim>
__global__ void __launch_bounds__(kBlockThreads, 1)
    attend_kernel(const __grid_constant__ Params params) {
  auto& shared = *static_cast<Shared<kDim>*>(ptx::dynamic_shared());
  const int warp = ptx::shuffle(ptx::thread_index() / kWarpSize, 0);
  shared.init_barriers(ptx::thread_index());
  if (ptx::thread_index() == kWarpSize && params.has_maps) {
    ptx::prefetch(params.k_map);
    ptx::prefetch(params.v_map);
  }
  ptx::fence_async_proxy();
  ptx::sync_block();
  ptx::launch_dependents();

  if (warp >= kGroupWarps) {
    ptx::grow_registers<kMathRegisters>();
    do_math<T>(params, shared, warp / kGroupWarps - 1, warp % kGroupWarps);
  } else {
    ptx::shrink_registers<kLoaderRegisters>();
    if (warp < Shared<kDim>::kStages) {
      KvLoader<kDim>(params, shared, warp).run();
    } else if (warp == kGroupWarps - 1) {
      TaskLoader<kDim>(params, shared).run();
    }
    ptx::wait_for_copies();  // a thread's cp.async must not outlive it
  }
}

int padded_dim(const Shape& shape) {
  return round_up(greater(shape.qk_dim, shape.v_dim), kPanelColumns);
}

struct Variant {
  void (*kernel)(Params);
  int shared_bytes;
};

template <int kDim>
Variant variant(DType dtype) {
  static_assert(sizeof(Shared<kDim>) <= 227 * 1024);
  return {dtype == DType::bfloat16 ? attend_kernel<Bf16, kDim> : attend_kernel<Fp16, kDim>,
          sizeof(Shared<kDim>)};
}

Variant variant(const Shape& shape) {
  constexpr Variant (*kByPanels[])(DType) = {variant<64>, variant<128>, variant<192>, variant<256>};
  return kByPanels[padded_dim(shape) / kPanelColumns - 1](shape.kv_dtype);
}

/// Whether every row of a 16-bit array starts at a multiple of 16 bytes.
bool rows_are_aligned(const void* data, int64_t strides_or_ed) {
  return reinterpret_cast<uintptr_t>(data) % 16 == 0 && strides_or_ed % kChunkColumns == 0;
}

bool rows_are_aligned(const PagedArray& cache) {
  return rows_are_aligned(cache.data, cache.page_stride | cache.token_stride | cache.head_stride);
}

}  // namespace

void prepare(const Shape& shape) {
  const Variant chosen = variant(shape);
  check(cudaFuncSetAttribute(chosen.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             chosen.shared_bytes),
        "loading the Hopper kernel");
}

// Derived from the data sheet, as docs/kernels.md shows, and not yet fitted to a measurement.
plan::CostModel cost_model(const Shape& shape, const Hardware& hardware) {
  const int dim = padded_dim(shape);
  const double useful = (shape.qk_dim + shape.v_dim) / (2.0 * dim);
  const double crowded_bytes_per_ns = 0.9 * hardware.peak_bytes_per_ns / hardware.sms;
  // With one or two heads, most of a narrow item's warps, and of its stage, would lie idle.
  const int32_t narrow_rows = shape.kv_heads > 2 ? kWarpRows : 0;
  return {.narrow = {.max_rows = narrow_rows,
                     .row_multiple = kWarpRows,
                     .max_heads = kGroupWarps,
                     .tile_tokens = tile_tokens(dim, true),
                     .flops_per_ns = 2000 * useful},
          .wide = {.max_rows = kMathGroups * kGroupRows,
                   .row_multiple = kGroupRows,
                   .max_heads = 1,
                   .tile_tokens = tile_tokens(dim, false),
                   .flops_per_ns = 4700 * useful},
          .max_narrow_cuts = 4,
          .workers = hardware.sms,
          .shares_per_worker = 1,
          .min_share_ns = 2000,
          .crowded_bytes_per_ns = lesser(crowded_bytes_per_ns, 55.0),
          .alone_bytes_per_ns = 55,
          .reread_bytes_per_ns = 55,
          .state_bytes_per_ns = 55,
          .item_ns = 300};
}

void attend(const Job& job, cudaStream_t stream) {
  const Problem& problem = job.problem;
  const Shape& shape = problem.shape;
  Params params{};
  params.job = job;
  params.q_aligned =
      rows_are_aligned(problem.q.data, problem.q.token_stride | problem.q.head_stride);
  params.kv_aligned = rows_are_aligned(problem.k) && rows_are_aligned(problem.v);
  params.has_maps =
      params.kv_aligned && shape.page_size >= kStripRows &&
      describe_cache(params.k_map, problem.k, shape, shape.qk_dim, kPanelColumns, kStripRows) &&
      describe_cache(params.v_map, problem.v, shape, shape.v_dim, kPanelColumns, kStripRows);
  params.only_edges_gathered = params.has_maps && shape.page_size % kStripRows == 0;

  const Variant chosen = variant(shape);
  launch(chosen.kernel, {job.work.shares, kBlockThreads, static_cast<size_t>(chosen.shared_bytes)},
         stream, params);
}

}  // namespace trunkline::cuda::sm90
