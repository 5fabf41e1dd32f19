// The sizes of a block's tiles, and how an item's rows are dealt to its math warps.
#pragma once

#include "cuda/fragment.cuh"
#include "cuda/pipeline/tile.cuh"
#include "plan/cost_model.h"

namespace trunkline::cuda {

/// A stage is filled a strip of this many tokens at a time.
constexpr int kStripRows = plan::kTileAlignment;

/// Of a stage, or the part of Q that is multiplied with it.
enum class Half : std::uint8_t { k, v };

/// What a math warp's 16 rows are: packed rows of the item, under one KV head.
struct WarpRows {
  Range rows;
  int32_t kv_head;

  /// The item's block of 16 rows with this number.
  TL_DEVICE static WarpRows block(const WorkItem& item, int number) {
    const int32_t begin = item.rows.begin + number * kWarpRows;
    return {item.rows.intersect({begin, begin + kWarpRows}), item.heads.begin};
  }
};

/// For loops whose math groups pass nothing to each other.
struct NoRelay {
  TL_DEVICE static void init(int /*thread*/) {}
};

/// A stage's `rows` are one head's tokens for a wide item. For a narrow one, they are divided among
/// `narrow_heads`. The loaders fill the columns past a tile's data with zeros.
template <int rows, int max_stages, int math_groups, int narrow_heads>
struct Ring {
  static constexpr int kRows = rows;
  static constexpr int kMaxStages = max_stages;
  static constexpr int kMathGroups = math_groups;
  static constexpr int kNarrowHeads = narrow_heads;
  static constexpr int kThreads = (1 + kMathGroups) * kGroupThreads;
  static constexpr bool kMultipliesFp8 = false;  ///< if not, FP8 is widened as it is loaded
  using Relay = NoRelay;

  TL_INLINE static constexpr int tile_tokens(bool narrow) {
    return narrow ? kRows / kNarrowHeads : kRows;
  }

  /// Where an item's first tile starts. An item with chunks is always wide.
  TL_INLINE static int32_t origin(Range tokens, Chunking chunking) {
    return chunking == Chunking::none ? plan::tile_origin(tokens) : tokens.begin & -kRows;
  }
};

/// Where K and V are separate, and `dim` is both head dims, padded. Each warp has whole rows: its
/// own, or in a narrow item all of them under its own head.
template <int dim, int rows, int max_stages, int math_groups>
struct SeparateGeometry
    : Ring<rows, max_stages, math_groups, lesser(kGroupWarps, rows / kStripRows)> {
  static constexpr bool kIsLatent = false;
  static constexpr int kDim = dim;
  using KTile = Tile<rows, dim>;
  using VTile = Tile<rows, dim>;

  struct Queries {
    Tile<kGroupRows, dim> of_group[math_groups];
  };

  TL_DEVICE static bool is_narrow(const WorkItem& item) { return item.narrow; }
  TL_DEVICE static bool takes_both(const WorkItem& item) { return item.rows.size() > kGroupRows; }
  TL_DEVICE static bool takes_all_queries(const WorkItem& /*item*/) { return false; }

  /// `rank` counts the groups that take the item.
  TL_DEVICE static WarpRows rows_of(const WorkItem& item, int rank, int warp) {
    if (!item.narrow) return WarpRows::block(item, rank * kGroupWarps + warp);
    const int32_t head = item.heads.begin + warp;
    return {head < item.heads.end ? item.rows : Range{}, head};
  }

  /// Calls `bring(tile, first_row, half)` for where a warp's rows of Q belong.
  template <class Bring>
  TL_DEVICE static void place_queries(Queries& queries, const WorkItem& /*item*/, int group,
                                      int warp, Bring bring) {
    bring(queries.of_group[group], warp * kWarpRows, Half::k);
  }
};

/// For a latent `dim` wide, padded, which is a stage's V; its K is the rotary part. No warp has the
/// registers for whole rows, so several divide the columns of the same rows. In a narrow item those
/// are the four of a group, with 16 rows. In a wide one, which only some GPUs have, they are a warp
/// of each group.
template <int dim, int rows, int max_stages, bool has_wide_loop>
struct LatentGeometry : Ring<rows, max_stages, 2, 1> {
  static constexpr bool kIsLatent = true;
  static constexpr bool kHasWideLoop = has_wide_loop;
  static constexpr int kDim = dim;
  static constexpr int kNarrowRows = 2 * kWarpRows;
  using KTile = Tile<rows, kMaxRopeDim>;
  using VTile = Tile<rows, dim>;

  template <int kQueryRows>
  struct QueryTiles {
    Tile<kQueryRows, kMaxRopeDim> q;
    Tile<kQueryRows, dim> qv;
  };

  struct NarrowGroup {
    QueryTiles<kWarpRows> tiles;
    /// Each warp's part of the scores. Tiles take turns, so that one barrier for each is enough.
    Packet<float, 4> scores[2][kGroupWarps][rows / 8][kWarpSize];
  };

  union Queries {
    NarrowGroup narrow[2];
    QueryTiles<has_wide_loop ? kGroupRows : kWarpRows> wide;
  };

  /// The planner's choice is only for its prices: a span's last tile may be narrow.
  TL_DEVICE static bool is_narrow(const WorkItem& item) {
    return !has_wide_loop || (item.rows.size() <= kNarrowRows && item.chunking == Chunking::none);
  }
  TL_DEVICE static bool takes_both(const WorkItem& item) {
    return !is_narrow(item) || item.rows.size() > kWarpRows;
  }
  TL_DEVICE static bool takes_all_queries(const WorkItem& item) { return !is_narrow(item); }

  TL_DEVICE static WarpRows rows_of(const WorkItem& item, int rank, int warp) {
    return WarpRows::block(item, is_narrow(item) ? rank : warp);
  }

  template <class Bring>
  TL_DEVICE static void place_queries(Queries& queries, const WorkItem& item, int group, int warp,
                                      Bring bring) {
    const auto bring_both = [&](auto& tiles) {
      bring(tiles.q, warp * kWarpRows, Half::k);
      bring(tiles.qv, warp * kWarpRows, Half::v);
    };
    if (is_narrow(item)) {
      if (warp == 0) bring_both(queries.narrow[group].tiles);
    } else if (group == 0) {
      bring_both(queries.wide);
    }
  }
};

}  // namespace trunkline::cuda
