// The backward pass for Hopper, with TMA for its loads and wgmma for its products.
#include "cuda/backward/launch.cuh"
#include "cuda/sm90/backward_products.cuh"
#include "cuda/sm90/tensor_map.h"

namespace trunkline::cuda::sm90 {
namespace {

using namespace gradient;

static_assert(kBoxRows == kWarpRows && kBoxColumns == kPanelColumns);

struct MappedParams : PassParams {
  bool has_maps;
  Divisor in_a_row[2];     ///< by side
  CUtensorMap maps[2][2];  ///< by side and operand
};

template <class Sizes>
struct WithBoxes : Sizes {
  using Params = MappedParams;

  TL_DEVICE static bool has_boxes(const Params& params) { return params.has_maps; }

  /// A lane copies the strip's box of one panel.
  template <class AnyTile>
  TL_DEVICE static void load_box(const Params& params, AnyTile& tile, int first_row,
                                 const Rows& rows, ptx::Barrier& full) {
    const int panel = lane_index();
    if (panel == 0) ptx::arrive_expecting(full, kWarpRows * Sizes::kDim * sizeof(uint16_t));
    ptx::sync_warp();
    const auto side = static_cast<int>(rows.side);
    const Divisor& in_a_row = params.in_a_row[side];
    if (panel < AnyTile::kPanels) {
      ptx::copy_box(
          tile.panels[panel][first_row], params.maps[side][rows.operand],
          {panel * kPanelColumns, static_cast<int32_t>(in_a_row.remainder(rows.first_token)),
           rows.head, static_cast<int32_t>(in_a_row.quotient(rows.first_token))},
          full);
    }
    ptx::sync_warp();
  }

  TL_DEVICE static void publish_stores() { ptx::fence_async_proxy(); }
};

template <Side kSide, int kDim>
struct OneSide : WithBoxes<Geometry<kSide, kDim, kGroupRows, kDim <= 128 ? 4 : 2>> {
  using Memory = gradient::Tiles<OneSide>;
  template <class T>
  using Products = GroupProducts<T, OneSide>;
};

struct BothSides : WithBoxes<Geometry<Side::keys, kSummedDim, kGroupRows, 3>> {
  using Memory = TilesWithScores<BothSides>;
  template <class T>
  using Products = SummingProducts<T, BothSides>;
};

/// With narrower heads, the sums would take twice the traffic for each product.
bool sums_d_q(const BackwardProblem& problem) {
  const int dim = greater(problem.shape.qk_dim, problem.shape.v_dim);
  return !problem.deterministic && dim > kSummedDim / 2 && dim <= kSummedDim;
}

/// Each row of [batch, seq] stands for a page, and packed tokens for a single one.
bool describe_side(MappedParams& params, Side side) {
  const BackwardProblem& problem = params.job.problem;
  const bool is_keys = side == Side::keys;
  const BackwardProblem::Tokens tokens = is_keys ? problem.k_tokens : problem.q_tokens;
  const int32_t in_a_row = tokens.in_a_row;
  if (tokens.count == 0) return false;
  params.in_a_row[static_cast<int>(side)] = Divisor(in_a_row);
  const int32_t heads = is_keys ? problem.shape.kv_heads : problem.shape.q_heads;
  const auto describe = [&](int operand, const TokenArray& array, int dim) {
    const PagedArray rows{array.data, array.sequence_gap + in_a_row * array.token_stride,
                          array.token_stride, array.head_stride};
    return describe_boxes(params.maps[static_cast<int>(side)][operand], rows,
                          {dim, in_a_row, heads, tokens.count / in_a_row});
  };
  return describe(0, is_keys ? problem.k : problem.q, problem.shape.qk_dim) &&
         describe(1, is_keys ? problem.v : problem.d_out, problem.shape.v_dim);
}

void run(const BackwardJob& job, cudaStream_t stream) {
  MappedParams params{pass_params(job), false, {}, {}};
  params.has_maps = params.is_aligned && describe_side(params, Side::queries) &&
                    describe_side(params, Side::keys);
  if (job.d_q_sums != nullptr) return launch_pass<BothSides>(params, stream);
  launch_both_sides<OneSide>(params, stream);
}

}  // namespace

const BackwardKernel kBackward{sums_d_q, run};

}  // namespace trunkline::cuda::sm90
