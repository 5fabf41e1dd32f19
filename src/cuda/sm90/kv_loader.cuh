// The warp that fills one stage with K and V.
//
// A stage is filled in strips of 16 tokens. TMA takes each strip that lies within the item and
// within one page. Any other is gathered row by row, with zeros for the tokens outside the item:
// masking their scores would not do, since that memory may hold NaN, and 0 x NaN is NaN.
#pragma once

#include "cuda/sm90/block.cuh"
#include "cuda/sm90/gather.cuh"

namespace trunkline::cuda::sm90 {

template <int kDim>
class KvLoader {
 public:
  TL_DEVICE KvLoader(const Params& params, Shared<kDim>& shared, int stage)
      : params_(params), shared_(shared), stage_(stage) {}

  TL_DEVICE void run() {
    const Problem& problem = params_.job.problem;
    for_each_item<kDim>(params_.job.work, [&](const WorkItem& item, int owner, int first_stage) {
      const int tokens = tile_tokens(kDim, item.narrow);
      const int first_tile = (stage_ + kStages - first_stage) % kStages;
      for (int32_t position = plan::tile_origin(item.tokens) + first_tile * tokens;
           position < item.tokens.end; position += kStages * tokens) {
        // The page ids arrive while the stage is still in use.
        const Strip strip = locate(item, position);
        fill(shared_.k[stage_], shared_.k_channel, owner, item, strip,
             {params_.k_map, problem.k, problem.shape.qk_dim});
        fill(shared_.v[stage_], shared_.v_channel, owner, item, strip,
             {params_.v_map, problem.v, problem.shape.v_dim});
        parity_ ^= 1;
      }
    });
  }

 private:
  using KvTile = typename Shared<kDim>::KvTile;
  static constexpr int kStages = Shared<kDim>::kStages;
  static constexpr int kStrips = Shared<kDim>::kRows / kStripRows;
  static constexpr uint32_t kBoxBytes = kStripRows * kPanelColumns * sizeof(uint16_t);

  struct Cache {
    const CUtensorMap& map;
    const PagedArray& array;
    int dim;
  };

  /// A lane looks after strip lane % kStrips, and copies its box of panel lane / kStrips.
  struct Strip {
    int32_t position;
    int32_t head;
    int32_t page;
    int32_t offset;
    uint32_t boxes;     ///< the lanes that have a box to copy
    uint32_t gathered;  ///< the strips to gather
  };

  TL_DEVICE Strip locate(const WorkItem& item, int32_t first_position) const {
    constexpr int kStripsPerHead = kStrips / kGroupWarps;
    const Shape& shape = params_.job.problem.shape;
    const int lane = lane_index();
    const int index = lane % kStrips;
    Strip strip{};
    strip.position = first_position + (item.narrow ? index % kStripsPerHead : index) * kStripRows;
    strip.head = item.heads.begin + (item.narrow ? index / kStripsPerHead : 0);

    // A strip past the item's end is a box past the cache's end, which TMA fills with zeros.
    strip.page = shape.pages;
    const int inside = item.tokens.intersect({strip.position, strip.position + kStripRows}).size();
    bool is_box = params_.has_maps && inside == 0;
    if (params_.has_maps && inside == kStripRows) {
      find(item, strip.position, strip.page, strip.offset);
      is_box = shape.page_size - strip.offset >= kStripRows;
    }
    const bool wanted = strip.head < item.heads.end;
    strip.boxes = ptx::ballot(wanted && is_box && lane < kStrips * KvTile::kPanels);
    strip.gathered = ptx::ballot(wanted && !is_box && lane < kStrips);
    return strip;
  }

  TL_DEVICE void find(const WorkItem& item, uint32_t position, int32_t& page,
                      int32_t& offset) const {
    const uint32_t page_size = params_.job.problem.shape.page_size;
    page = params_.job.work.pages[item.table + position / page_size];
    offset = static_cast<int32_t>(position % page_size);
  }

  TL_DEVICE void fill(KvTile& tile, Channel<kStages>& channel, int owner, const WorkItem& item,
                      const Strip& strip, const Cache& cache) const {
    const int lane = lane_index();
    ptx::Barrier& full = channel.full[owner][stage_];
    ptx::wait(channel.empty[stage_], parity_);

    if (strip.gathered != 0) {
#pragma unroll 1
      for (int index = 0; index < kStrips; ++index) {
        if ((strip.gathered >> index & 1) != 0) gather_strip(tile, item, strip, index, cache);
      }
      ptx::hold_for_copies(full);
    }
    ptx::sync_warp();
    if (lane == 0) ptx::arrive_expecting(full, ptx::count_bits(strip.boxes) * kBoxBytes);
    ptx::sync_warp();
    if ((strip.boxes >> lane & 1) != 0) {
      const int panel = lane / kStrips;
      ptx::copy_box(tile.panels[panel][lane % kStrips * kStripRows], cache.map,
                    {panel * kPanelColumns, strip.offset, strip.head, strip.page}, full);
    }
  }

  TL_DEVICE void gather_strip(KvTile& tile, const WorkItem& item, const Strip& strip, int index,
                              const Cache& cache) const {
    const int32_t position = ptx::shuffle(strip.position, index) + lane_index() % kStripRows;
    const int32_t head = ptx::shuffle(strip.head, index);
    RowSource source{nullptr, cache.array.data, cache.dim, params_.kv_aligned};
    if (item.tokens.contains(position)) {
      int32_t page = 0;
      int32_t offset = 0;
      find(item, position, page, offset);
      source.row = cache.array.template at<const uint16_t>(page, offset, head);
    }
    gather(tile, index * kStripRows, kStripRows, source, 0);
  }

  const Params& params_;
  Shared<kDim>& shared_;
  int stage_;
  uint32_t parity_ = 1;  // a fresh stage counts as emptied
};

}  // namespace trunkline::cuda::sm90
