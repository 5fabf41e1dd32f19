// What a block of the backward pass works on.
//
// It owns some rows of one `Side`, and holds their gradients in registers while the other side's
// rows pass by in tiles. A side has two operands: Q and dO, or K and V. Products of the first with
// the first give the scores, and of the second with the second dP. So one loop serves both sides,
// and where the keys are the block's own, its scores are transposed.
//
// Rows of both sides are named by their position in the sequence.
#pragma once

#include "cuda/backward/job.h"
#include "cuda/pipeline/tile.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/row_task.cuh"

namespace trunkline::cuda::gradient {

enum class Side : std::uint8_t { queries, keys };

constexpr int kWarps = 2 * kGroupWarps;
constexpr int kThreads = kWarps * kWarpSize;

/// `dim` is both head dims, padded. No thread has the registers for gradients over 128 wide, so
/// there the two groups of warps take the same rows, and half of the columns each.
template <Side side, int dim, int passing_rows, int stages>
struct Geometry {
  static constexpr bool kOwnsKeys = side == Side::keys;
  static constexpr int kDim = dim;
  static constexpr int kColumns = lesser(dim, 128);
  static constexpr int kOwnTiles = dim == kColumns ? 2 : 1;
  static constexpr int kOwnRows = kOwnTiles * kGroupRows;
  static constexpr int kPassingRows = passing_rows;
  static constexpr int kStages = stages;

  using OwnTile = Tile<kGroupRows, dim>;
  using PassingTile = Tile<passing_rows, dim>;

  TL_DEVICE static int own_tile(int group) { return kOwnTiles == 2 ? group : 0; }
  TL_DEVICE static int first_column(int group) { return kOwnTiles == 2 ? 0 : group * kColumns; }
};

template <class Config>
struct Tiles {
  /// Of passing queries.
  struct alignas(8) Terms {
    float lse_log2[Config::kPassingRows];
    float delta[Config::kPassingRows];
  };

  typename Config::OwnTile own[2][Config::kOwnTiles];  ///< by operand
  typename Config::PassingTile passing[Config::kStages][2];
  Terms terms[Config::kStages];
  ptx::Barrier own_full;
  ptx::Barrier full[Config::kStages];
  ptx::Barrier empty[Config::kStages];
};

struct PassParams {
  BackwardJob job;
  /// Request i's blocks start at slot (its first token) / kOwnRows + i. That leaves each enough,
  /// with no sum over the requests and no knowledge of them on the host.
  int32_t slots;
  /// These run side by side. The longest blocks of all should start first, but the rows that pass
  /// the running blocks should fit the L2.
  int32_t heads_together;
  bool is_aligned;  ///< every row that is loaded starts at a multiple of 16 bytes
};

/// Where one operand's rows lie.
struct Rows {
  Side side;
  int operand;
  int32_t first_token;
  int32_t head;
};

/// A block's own rows.
template <class Config>
struct Share {
  int32_t request = 0;
  int32_t head = 0;
  Sequence sequence{};
  Range own{};  ///< empty for a spare block

  TL_DEVICE explicit Share(const PassParams& params) {
    const BackwardJob& job = params.job;
    if (!*job.is_valid) return;
    const auto block = static_cast<uint32_t>(ptx::block_index());
    const uint32_t round = block / params.heads_together;
    const auto slot = static_cast<int32_t>(round % params.slots);
    head = static_cast<int32_t>(round / params.slots * params.heads_together +
                                block % params.heads_together);
    const auto first_slot = [&](int32_t i) {
      const Sequence& other = job.sequences[i];
      return (Config::kOwnsKeys ? other.keys : other.queries).begin / Config::kOwnRows + i;
    };
    request = first_where({1, job.requests}, [&](int32_t i) { return first_slot(i) > slot; }) - 1;
    sequence = job.sequences[request];

    // Under a causal mask, the first keys and the last queries have the most to do.
    const int32_t skipped = (slot - first_slot(request)) * Config::kOwnRows;
    const int32_t length = sequence.keys.size();
    if (skipped < 0) return;
    own = Config::kOwnsKeys
              ? Range{skipped, lesser(skipped + Config::kOwnRows, length)}
              : Range{greater(length - skipped - Config::kOwnRows, sequence.first_position()),
                      length - skipped};
  }

  TL_DEVICE int32_t token(Side side, int32_t position) const {
    return side == Side::keys ? sequence.keys.begin + position
                              : sequence.queries.end - sequence.keys.size() + position;
  }

  /// The passing rows that meet an own row, in a `lap` of the walk.
  TL_DEVICE Range meeting(const Mask& mask, int32_t position, int lap) const {
    if (position >= own.end) return {};
    const int32_t length = sequence.keys.size();
    return Config::kOwnsKeys ? mask.viewers(position, sequence.first_position(), length)
                             : mask.visible(position, length, lap == 0 ? Part::sinks : Part::main);
  }

  /// If not, the row may hold anything.
  TL_DEVICE bool is_met(const Mask& mask, int32_t position) const {
    return !meeting(mask, position, 0).empty() || !meeting(mask, position, 1).empty();
  }
};

/// Goes through the passing tiles. Keys meet the same queries in a lap for each query head. Queries
/// meet the sink tokens in one lap, and the other keys in a second.
template <class Config>
struct Walk {
  int lap = -1;
  int32_t position = 0;
  Range rows{};  ///< of the lap; empty at the end

  TL_DEVICE Walk(const BackwardProblem& problem, const Share<Config>& share) {
    start_next_lap(problem, share);
  }

  TL_DEVICE bool exists() const { return !rows.empty(); }

  TL_DEVICE void advance(const BackwardProblem& problem, const Share<Config>& share) {
    position += Config::kPassingRows;
    if (TL_SELDOM(position >= rows.end)) start_next_lap(problem, share);
  }

  TL_DEVICE int32_t q_head(const BackwardProblem& problem, const Share<Config>& share) const {
    return Config::kOwnsKeys ? share.head * group(problem) + lap : share.head;
  }

 private:
  TL_DEVICE static int group(const BackwardProblem& problem) {
    return static_cast<int>(problem.scoring.group.value());
  }

  TL_DEVICE void start_next_lap(const BackwardProblem& problem, const Share<Config>& share) {
    rows = {};
    while (rows.empty() && ++lap < (Config::kOwnsKeys ? group(problem) : 2)) {
      const Range first = share.meeting(problem.mask, share.own.begin, lap);
      const Range last = share.meeting(problem.mask, share.own.end - 1, lap);
      rows = {first.begin, greater(first.end, last.end)};
    }
    position = Config::kOwnsKeys ? rows.begin : rows.begin & -Dropper::kBlockKeys;
  }
};

}  // namespace trunkline::cuda::gradient
