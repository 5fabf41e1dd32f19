// Loads the strips of a stage that suit TMA: those within the item and within one page.
#pragma once

#include <cuda.h>

#include "cuda/pipeline/kv_loader.cuh"
#include "cuda/sm90/tensor_map.h"

namespace trunkline::cuda::sm90 {

static_assert(kBoxRows == kStripRows && kBoxColumns == kPanelColumns);

struct Params : BlockParams {
  bool has_maps;
  CUtensorMap k_map;
  CUtensorMap v_map;
};

/// wgmma sees what cp.async wrote only after a fence, which tiles that came wholly by TMA can skip.
class GatherFence {
 public:
  template <class Feed>
  TL_DEVICE GatherFence(const Params& params, const Feed& feed)
      : boxed_(params.has_maps && ptx::ballot(feed.task().has_whole_strips) != 0 ? feed.part()
                                                                                 : Range{}) {}

  TL_DEVICE void before_reading(int32_t position, int tokens) const {
    if (!boxed_.covers({position, position + tokens})) ptx::fence_async_proxy();
  }

 private:
  Range boxed_;
};

/// A lane looks after strip lane % kStrips, and copies its box of panel lane / kStrips.
template <int kStrips>
class Boxes {
 public:
  template <class Rows>
  TL_DEVICE Boxes(const Params& params, const Rows& rows, bool is_fp8)
      : params_(params), spread_(is_fp8 ? 2 : 1), is_reread_(rows.item.is_reread) {
    const int strip = lane_index() % kStrips;
    const int row = strip * kStripRows;
    const int32_t position = rows.position(row);
    const int inside = rows.item.tokens.intersect({position, position + kStripRows}).size();
    head_ = rows.head(row);
    // A strip outside the item is a box past the cache's end, which TMA fills with zeros.
    page_ = params.job.problem.shape.pages;
    bool is_box = params.has_maps && inside == 0;
    if (params.has_maps && inside == kStripRows) {
      page_ = rows.page(row);
      offset_ = rows.offset(row);
      is_box = params.job.problem.shape.page_size - offset_ >= kStripRows;
    }
    const bool is_wanted =
        (rows.wanted_strips() >> strip & 1) != 0 && lane_index() / kStrips % spread_ == 0;
    lanes_ = ptx::ballot(is_wanted && is_box);
  }

  TL_DEVICE uint32_t strips() const { return lanes_ & ((1U << kStrips) - 1); }

  template <class KvTile>
  TL_DEVICE void start(KvTile& tile, Half half, ptx::Barrier& full) const {
    constexpr uint32_t kBoxBytes = kBoxRows * kBoxColumns * sizeof(uint16_t);
    const int lane = lane_index();
    const uint32_t lanes = lanes_ & ((1U << kStrips * KvTile::kPanels) - 1);
    if (lane == 0) ptx::arrive_expecting(full, ptx::count_bits(lanes) * kBoxBytes);
    ptx::sync_warp();
    if ((lanes >> lane & 1) == 0) return;
    const int panel = lane / kStrips;
    // A stream of K and V would otherwise push the plan and the states out of the cache.
    ptx::copy_box(tile.panels[panel][lane % kStrips * kStripRows],
                  half == Half::k ? params_.k_map : params_.v_map,
                  {panel / spread_ * kPanelColumns, offset_, head_, page_}, full,
                  is_reread_ ? ptx::Reuse::likely : ptx::Reuse::none);
  }

 private:
  const Params& params_;
  int spread_;  // FP8 goes to every other panel
  bool is_reread_;
  int32_t head_;
  int32_t page_;
  int32_t offset_ = 0;
  uint32_t lanes_;  // those whose strip is a box
};

}  // namespace trunkline::cuda::sm90
