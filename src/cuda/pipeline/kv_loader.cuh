// A warp that fills stages with K and V.
//
// A stage is filled in strips of 16 tokens. `Config::Boxes` takes those that it can load in one
// piece. The others are gathered row by row, with zeros for the tokens outside the item: masking
// their scores would not do, since that memory may hold NaN, and 0 x NaN is NaN.
//
// FP8 comes the same way, and the loader converts it in the stage before it passes that on.
#pragma once

#include "cuda/pipeline/block.cuh"
#include "cuda/pipeline/gather.cuh"
#include "cuda/pipeline/widen.cuh"

namespace trunkline::cuda {

/// What the rows of a stage are to hold.
template <class Config>
struct StageRows {
  static constexpr int kStrips = Config::kRows / kStripRows;
  static constexpr int kNarrowTokens = Config::tile_tokens(true);

  const BlockParams& params;
  const WorkItem& item;
  int32_t first_position;

  TL_DEVICE int32_t position(uint32_t row) const {
    return first_position + static_cast<int32_t>(item.narrow ? row % kNarrowTokens : row);
  }
  TL_DEVICE int32_t head(uint32_t row) const {
    return static_cast<int32_t>(
        params.repeats.quotient(item.heads.begin + (item.narrow ? row / kNarrowTokens : 0)));
  }
  TL_DEVICE int32_t page(uint32_t row) const {
    return params.job.work
        .pages[item.table + params.page_size.quotient(position(row) + item.shift)];
  }
  TL_DEVICE int32_t offset(uint32_t row) const {
    return static_cast<int32_t>(params.page_size.remainder(position(row) + item.shift));
  }

  /// A bit for each strip that some warp will read.
  TL_DEVICE uint32_t wanted_strips() const {
    return (1U << (item.narrow ? item.heads.size() * kNarrowTokens / kStripRows : kStrips)) - 1;
  }
};

/// `Boxes` for a GPU without TMA.
struct NoBoxes {
  template <class Rows>
  TL_DEVICE NoBoxes(const BlockParams& /*params*/, const Rows& /*rows*/, bool /*is_fp8*/) {}

  /// A bit for each strip that it loads.
  TL_DEVICE static uint32_t strips() { return 0; }

  /// Starts its loads, and makes the loader's arrival on `full`.
  template <class KvTile>
  TL_DEVICE static void start(KvTile& /*tile*/, Half /*half*/, ptx::Barrier& full) {
    if (lane_index() == 0) ptx::arrive(full);
  }
};

template <class T, class Config, bool kIsFp8>
class KvLoader {
 public:
  using Params = typename Config::Params;

  TL_DEVICE KvLoader(const Params& params, Shared<Config>& shared, int index)
      : params_(params), shared_(shared), stage_(index) {}

  TL_DEVICE void run(Range items) {
    const int loaders = count_kv_loaders<Config>(params_);
    const int stages = Config::stages(params_);
    for_each_item(params_, shared_, items, [&](const WorkItem& item, int owner, int first_stage) {
      const int tokens = Config::tile_tokens(item.narrow);
      const int first_tile = stage_ - first_stage + (stage_ < first_stage ? stages : 0);
      for (int32_t position = Config::origin(item.tokens, item.chunking) + first_tile * tokens;
           position < item.tokens.end; position += loaders * tokens) {
        load({params_, item, position}, owner);
        stage_ += loaders;
        if (stage_ >= stages) {
          stage_ -= stages;
          parities_ ^= 1;
        }
      }
    });
  }

 private:
  using Rows = StageRows<Config>;
  static constexpr int kRounds = ceil_div(Config::kRows, kWarpSize);
  static constexpr int32_t kNoPage = -1;

  /// Of rows lane, lane + 32 and so on.
  struct LanePages {
    int32_t of_round[kRounds];

    /// Shifts rather than indexes, so that the array can stay in registers.
    TL_DEVICE int32_t take() {
      const int32_t first = of_round[0];
#pragma unroll
      for (int i = 1; i < kRounds; ++i) of_round[i - 1] = of_round[i];
      return first;
    }
  };

  TL_DEVICE void load(const Rows& rows, int owner) {
    // All the page ids are asked for at once, and arrive while the stage is still in use.
    const typename Config::Boxes boxes(params_, rows, kIsFp8);
    const uint32_t gathered = rows.wanted_strips() & ~boxes.strips();
    LanePages pages;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const int row = round * kWarpSize + lane_index();
      const bool is_read =
          (gathered >> row / kStripRows & 1) != 0 && rows.item.tokens.contains(rows.position(row));
      pages.of_round[round] = is_read ? rows.page(row) : kNoPage;
    }

    const auto fill = [&](auto& tile, Channel<Config>& channel, Half half) {
      ptx::Barrier& arrived = converts(half) ? landed(half) : channel.full[owner][stage_];
      ptx::wait(channel.empty[stage_], parities_ & 1);
      if (gathered != 0) {
        gather_strips(tile, half, rows, gathered, pages);
        ptx::hold_for_copies(arrived);
      }
      ptx::sync_warp();
      boxes.start(tile, half, arrived);
    };
    auto& stage = shared_.stages[stage_];
    fill(stage.k, shared_.k_channel, Half::k);
    fill(stage.v, shared_.v_channel, Half::v);
    if constexpr (converts(Half::k))
      convert(stage.k, Half::k, rows, shared_.k_channel.full[owner][stage_]);
    if constexpr (converts(Half::v))
      convert(stage.v, Half::v, rows, shared_.v_channel.full[owner][stage_]);
    if (kIsFp8) parities_ ^= 2;
  }

  TL_DEVICE static constexpr bool converts(Half half) {
    return kIsFp8 && (half == Half::v || !Config::kMultipliesFp8);
  }

  TL_DEVICE ptx::Barrier& landed(Half half) const {
    const uint32_t loader = static_cast<uint32_t>(stage_) % count_kv_loaders<Config>(params_);
    return shared_.landed[loader][static_cast<int>(half)];
  }

  template <class KvTile>
  TL_DEVICE void convert(KvTile& tile, Half half, const Rows& rows, ptx::Barrier& full) const {
    ptx::wait(landed(half), parities_ >> 1);
    if constexpr (Config::kMultipliesFp8) {
      Config::transpose(tile);
    } else {
      const int count = ptx::count_bits(rows.wanted_strips());
#pragma unroll 1
      for (int strip = 0; strip < count; ++strip) widen_strip<T>(tile, strip * kStripRows);
    }
    Config::finish_reading();
    ptx::sync_warp();
    if (lane_index() == 0) ptx::arrive(full);
  }

  template <class KvTile>
  TL_DEVICE void gather_strips(KvTile& tile, Half half, const Rows& rows, uint32_t strips,
                               LanePages pages) const {
    const Problem& problem = params_.job.problem;
    const PagedArray& cache = half == Half::k ? problem.k : problem.v;
    const int dim = half == Half::k ? params_.k_columns : params_.v_columns;
#pragma unroll 1
    for (int first_row = 0; strips != 0; first_row += kWarpSize) {
      const int row = first_row + lane_index();
      const int32_t page = pages.take();
      const RowSource source{page == kNoPage
                                 ? static_cast<const uint16_t*>(cache.data)
                                 : cache.at<const uint16_t>(page, rows.offset(row), rows.head(row)),
                             ptx::ballot(page != kNoPage), dim, params_.kv_aligned};
#pragma unroll 1
      for (int lane = 0; lane < kWarpSize; lane += kStripRows, strips >>= 1) {
        if ((strips & 1) != 0)
          gather<kStripRows, kIsFp8>(tile, first_row + lane, kStripRows, source, lane);
      }
    }
  }

  const Params& params_;
  Shared<Config>& shared_;
  int stage_;
  uint32_t parities_ = 1;  // bit 0 for `empty`, where a fresh stage counts; bit 1 for `landed`
};

}  // namespace trunkline::cuda
