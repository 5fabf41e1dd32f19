// What the host does alike for each main kernel.
#pragma once

#include "cuda/kernels.h"
#include "cuda/pipeline/block.cuh"
#include "cuda/pipeline/gather.cuh"

namespace trunkline::cuda {

/// Calls `visit` with the configuration for the shape's head dims, padded.
template <template <int> class Separate, template <int> class Latent, class Visit>
auto with_config(const Shape& shape, Visit visit) {
  if (shape.latent) return shape.v_dim <= 256 ? visit(Latent<256>{}) : visit(Latent<512>{});
  const int dim = greater(shape.qk_dim, shape.v_dim);
  if (dim <= 64) return visit(Separate<64>{});
  if (dim <= 128) return visit(Separate<128>{});
  return dim <= 192 ? visit(Separate<192>{}) : visit(Separate<256>{});
}

inline BlockParams block_params(Job job) {
  Problem& problem = job.problem;
  const Shape& shape = problem.shape;
  const int kv_per_column = 2 / size_of(shape.kv_dtype);
  const int q_per_column = 2 / size_of(shape.q_dtype);
  for (PagedArray* cache : {&problem.k, &problem.v}) {
    for (int64_t* stride : {&cache->page_stride, &cache->token_stride, &cache->head_stride})
      *stride /= kv_per_column;
  }
  for (TokenArray* q : {&problem.q, &problem.qv}) {
    for (int64_t* stride : {&q->sequence_gap, &q->token_stride, &q->head_stride})
      *stride /= q_per_column;
  }

  return {.job = job,
          .page_size = Divisor(shape.page_size),
          .group = Divisor(shape.group()),
          .repeats = Divisor(shape.repeats),
          // Without a rotary part, K is the first few columns of V, and meets zeros in Q.
          .k_columns = greater(shape.k_dim() / kv_per_column, kPacketColumns),
          .v_columns = shape.v_dim / kv_per_column,
          .q_columns = shape.k_dim() / q_per_column,
          .qv_columns = shape.v_dim / q_per_column,
          .kv_aligned = has_aligned_rows(problem.k) && has_aligned_rows(problem.v),
          .q_aligned = has_aligned_rows(problem.q) && has_aligned_rows(problem.qv)};
}

/// Of one SM. They come from data sheets, as docs/kernels.md shows, and not from a measurement.
struct Speeds {
  double narrow_flops_per_ns;
  double wide_flops_per_ns;
  double bytes_per_ns;  ///< the most that it can pull
  int32_t wide_row_multiple = kWarpRows;
};

template <class Config>
plan::CostModel cost_model(const Shape& shape, const Hardware& hardware, const Speeds& speeds) {
  constexpr int kPaddedDims = 2 * Config::kDim + (Config::kIsLatent ? kMaxRopeDim : 0);
  const double useful = 1.0 * (shape.qk_dim + shape.v_dim) / kPaddedDims;
  plan::Loop narrow{.max_rows = kWarpRows,
                    .row_multiple = kWarpRows,
                    .least_rows = kWarpRows,
                    .max_heads = Config::kNarrowHeads,
                    .tile_tokens = Config::tile_tokens(true),
                    .flops_per_ns = speeds.narrow_flops_per_ns * useful};
  plan::Loop wide{.max_rows = Config::kMathGroups * kGroupRows,
                  .row_multiple = speeds.wide_row_multiple,
                  // One group alone leaves the tensor cores idle during its softmax.
                  .least_rows = Config::kMathGroups == 1 ? kGroupRows : kGroupRows * 5 / 4,
                  .max_heads = 1,
                  .tile_tokens = Config::tile_tokens(false),
                  .flops_per_ns = speeds.wide_flops_per_ns * useful};
  if constexpr (Config::kIsLatent) {
    narrow.max_rows = Config::kNarrowRows;
    narrow.least_rows = kWarpRows * 5 / 4;
    wide.max_rows = wide.least_rows = kGroupRows;
    if (!Config::kHasWideLoop) wide = narrow;
  } else if (Config::kMultipliesFp8 || 2 * shape.kv_heads <= Config::kNarrowHeads) {
    narrow.max_rows = 0;  // it has none, or most of its warps and of its stage would lie idle
  }

  const double crowded_bytes_per_ns = 0.9 * hardware.peak_bytes_per_ns / hardware.sms;
  return {.narrow = narrow,
          .wide = wide,
          .max_narrow_cuts = Config::kNarrowHeads == 1 ? INT32_MAX : 4,
          .workers = hardware.sms,
          .shares_per_worker = 1,
          .min_share_ns = 2000,
          .crowded_bytes_per_ns = lesser(crowded_bytes_per_ns, speeds.bytes_per_ns),
          .alone_bytes_per_ns = speeds.bytes_per_ns,
          .reread_bytes_per_ns = speeds.bytes_per_ns,
          .state_bytes_per_ns = speeds.bytes_per_ns,
          .item_ns = 300,
          .hidden_rows = Config::kMathGroups == 1 ? 0
                         : Config::kIsLatent      ? kWarpRows
                                                  : kGroupRows,
          .max_gang = 4,
          .cache_bytes = hardware.cache_bytes / 3};
}

}  // namespace trunkline::cuda
