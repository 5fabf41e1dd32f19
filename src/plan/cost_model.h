// How long work takes on a device. Each back end supplies the constants.
#pragma once

#include "core/problem.h"

namespace trunkline::plan {

/// The items that one of a back end's main loops takes, and its speed.
struct Loop {
  int32_t max_rows;      ///< per KV head
  int32_t row_multiple;  ///< rows are padded to this
  int32_t least_rows;    ///< fewer take as long, since the loop then waits on its own latency
  int32_t max_heads;
  int32_t tile_tokens;  ///< ranges are best cut at multiples of this; itself a multiple of 16
  double flops_per_ns;  ///< of one worker
};

/// Tiles start at a multiple of this, so that they meet common page sizes at a page's edge.
constexpr int32_t kTileAlignment = 16;

/// Where the first tile of `tokens` starts.
TL_INLINE int32_t tile_origin(Range tokens) { return tokens.begin & -kTileAlignment; }

TL_INLINE int32_t count_tiles(Range tokens, int32_t tile_tokens) {
  return ceil_div(tokens.end - tile_origin(tokens), tile_tokens);
}

struct CostModel {
  Loop narrow;
  Loop wide;
  /// A narrow item has several heads, so cutting it makes that many more states. A range that needs
  /// more cuts than this goes to the wide loop, a head at a time.
  int32_t max_narrow_cuts;

  int32_t workers;            ///< threads or SMs
  int32_t shares_per_worker;  ///< above 1 where workers claim shares as they go
  double min_share_ns;        ///< less is not worth another worker

  double crowded_bytes_per_ns;  ///< one worker's part of the memory bandwidth
  double alone_bytes_per_ns;    ///< what one worker can pull when the others leave it room
  double reread_bytes_per_ns;   ///< of a range that another request has just read
  double state_bytes_per_ns;    ///< states pass between workers, which on a CPU is slow
  double item_ns;               ///< to start and finish an item, besides its rows
  /// An item of up to this many rows per head starts and finishes while another is multiplied.
  int32_t hidden_rows = 0;
  /// The fewest rows of a wide item that is divided to spare a cut. 0: none is.
  int32_t least_divided_rows = 0;
  int32_t max_gang = 1;     ///< see spans.h
  int64_t cache_bytes = 0;  ///< of K and V that all workers can keep near while they reread it

  TL_INLINE int32_t max_shares() const { return workers == 1 ? 1 : workers * shares_per_worker; }

  /// Of one token under one KV head.
  TL_INLINE static double compute_ns(const Loop& loop, const Shape& shape, int32_t rows) {
    const int32_t paid_rows = greater(round_up(rows, loop.row_multiple), loop.least_rows);
    return paid_rows * 2.0 * (shape.qk_dim + shape.v_dim) / loop.flops_per_ns;
  }

  /// What a worker loses by starting and finishing an item.
  TL_INLINE double start_ns(const Shape& shape, int32_t rows, int32_t heads) const {
    return (item_ns + state_ns(shape) * rows * heads) * (rows <= hidden_rows ? 0.25 : 1);
  }

  /// To write one row's state and read it back.
  TL_INLINE double state_ns(const Shape& shape) const {
    return 2.0 * shape.v_dim * sizeof(float) / state_bytes_per_ns;
  }
};

}  // namespace trunkline::plan
