// Brings a backward block's tiles into shared memory.
//
// The gradients leave no registers for a loading warp, so each warp loads a strip of 16 rows on its
// way into a step. A whole strip comes as a box, where there are boxes. The others are gathered,
// with zeros for the rows that meet nothing, which may hold NaN.
#pragma once

#include "cuda/backward/block.cuh"
#include "cuda/pipeline/gather.cuh"

namespace trunkline::cuda::gradient {

template <class Config>
class TileFeed {
 public:
  using Params = typename Config::Params;

  /// Returns once the own tiles are there.
  TL_DEVICE TileFeed(const Params& params, Tiles<Config>& shared, const Share<Config>& share,
                     int warp)
      : params_(params), shared_(shared), share_(share), warp_(warp), ahead_(problem(), share) {
    if (ptx::thread_index() == 0) ptx::init(shared.own_full, 2 * kOwnStrips);
    if (ptx::thread_index() < kStages) {
      ptx::init(shared.full[ptx::thread_index()], 2 * kPassingStrips);
      ptx::init(shared.empty[ptx::thread_index()], kWarps);
    }
    Config::publish_stores();
    ptx::sync_block();
    load_own();
#pragma unroll 1
    for (int step = 0; step < kLead; ++step) load_ahead(step);
    ptx::wait(shared.own_full, 0);
    Config::publish_stores();
  }

  /// Returns the stage that holds the step's tiles.
  TL_DEVICE int wait_for(uint32_t step, const Walk<Config>& walk) {
    load_ahead(step + kLead);
    ptx::wait(shared_.full[step % kStages], step / kStages % 2);
    // A tile that came wholly in boxes has no stores to publish.
    const Range tile{walk.position, walk.position + Config::kPassingRows};
    if (!Config::has_boxes(params_) || !walk.rows.covers(tile)) Config::publish_stores();
    return static_cast<int>(step % kStages);
  }

  TL_DEVICE void release(int stage) const {
    ptx::sync_warp();
    if (lane_index() == 0) ptx::arrive(shared_.empty[stage]);
  }

 private:
  static constexpr int kStages = Config::kStages;
  static constexpr int kOwnStrips = Config::kOwnRows / kWarpRows;
  static constexpr int kPassingStrips = Config::kPassingRows / kWarpRows;
  /// A stage to spare lets one group run ahead, and so multiply while the other does not.
  static constexpr int kLead = greater(kStages - 2, 1);
  static constexpr Side kOwn = Config::kOwnsKeys ? Side::keys : Side::queries;
  static constexpr Side kPassing = Config::kOwnsKeys ? Side::queries : Side::keys;
  static_assert(2 * kPassingStrips <= kWarps);

  TL_DEVICE const BackwardProblem& problem() const { return params_.job.problem; }

  TL_DEVICE void load_own() const {
#pragma unroll 1
    for (int strip = warp_; strip < 2 * kOwnStrips; strip += kWarps) {
      const int row = strip / 2 * kWarpRows;
      const int32_t position = share_.own.begin + row;
      load_strip(shared_.own[strip % 2][row / kGroupRows], row % kGroupRows,
                 {kOwn, strip % 2, share_.token(kOwn, position), share_.head},
                 share_.is_met(problem().mask, position + lane_index() % kWarpRows),
                 shared_.own_full);
    }
  }

  TL_DEVICE void load_ahead(uint32_t step) {
    if (warp_ >= 2 * kPassingStrips || !ahead_.exists()) return;
    const uint32_t stage = step % kStages;
    const int operand = warp_ % 2;
    const int row = warp_ / 2 * kWarpRows;
    const int32_t q_head = ahead_.q_head(problem(), share_);
    const Rows rows{kPassing, operand, share_.token(kPassing, ahead_.position + row),
                    Config::kOwnsKeys
                        ? q_head
                        : static_cast<int32_t>(problem().scoring.group.quotient(q_head))};
    const int own_row = lane_index() % kWarpRows;
    const bool is_present = ahead_.rows.contains(ahead_.position + row + own_row);

    ptx::wait(shared_.empty[stage], (step / kStages + 1) % 2);
    // A strip of Q brings its rows' LSEs, and one of dO their deltas.
    if (Config::kOwnsKeys && lane_index() < kWarpRows) {
      const RowTerms& from =
          params_.job
              .terms[is_present ? params_.job.row_index(rows.first_token + own_row, q_head) : 0];
      auto& to = shared_.terms[stage];
      ptx::copy_4_bytes((operand == 0 ? to.lse_log2 : to.delta) + row + own_row,
                        operand == 0 ? &from.lse_log2 : &from.delta, is_present);
      ptx::hold_for_copies(shared_.full[stage]);
    }
    load_strip(shared_.passing[stage][operand], row, rows, is_present, shared_.full[stage]);
    ahead_.advance(problem(), share_);
  }

  /// Makes one arrival on `full`. Lane i says whether row i % 16 `is_present`.
  template <class AnyTile>
  TL_DEVICE void load_strip(AnyTile& tile, int first_row, const Rows& rows, bool is_present,
                            ptx::Barrier& full) const {
    ptx::sync_warp();
    const uint32_t present = ptx::ballot(is_present);
    if (present == ~0U && Config::has_boxes(params_))
      return Config::load_box(params_, tile, first_row, rows, full);
    const bool is_first = rows.operand == 0;
    const TokenArray& array = rows.side == Side::keys ? (is_first ? problem().k : problem().v)
                                                      : (is_first ? problem().q : problem().d_out);
    const RowSource source{
        is_present
            ? array.at<const uint16_t>(rows.first_token + lane_index() % kWarpRows, rows.head)
            : static_cast<const uint16_t*>(array.data),
        present, is_first ? problem().shape.qk_dim : problem().shape.v_dim, params_.is_aligned};
    gather<kWarpRows, false>(tile, first_row, kWarpRows, source, 0);
    ptx::hold_for_copies(full);
    ptx::sync_warp();
    if (lane_index() == 0) ptx::arrive(full);
  }

  const Params& params_;
  Tiles<Config>& shared_;
  const Share<Config>& share_;
  int warp_;
  Walk<Config> ahead_;
};

}  // namespace trunkline::cuda::gradient
