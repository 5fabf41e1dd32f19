// The arithmetic of the narrow loop, for query rows in blocks of one size.
//
// K and V go from the cache straight to registers, with dims across the lanes.
#pragma once

#include "cpu/kernel/item.h"
#include "cpu/kernel/kv_tile.h"
#include "cpu/kernel/scratch.h"
#include "cpu/kernel/softmax.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kNarrowRows = 16;
constexpr int kNarrowHeads = 32;
constexpr int kNarrowTokens = 16;

/// Some of an item's rows under all its heads, in blocks of kRows. A vector of scores is kRows rows
/// by kTokens tokens. `Keys` is the arithmetic of Q K^T, and `Math` that of P V.
template <class Math, class Keys, int kRows>
class RowBlocks {
 public:
  using T = typename Math::Element;
  using Tile = KvTile<T, kNarrowTokens>;

  RowBlocks(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        key_bands_(count_key_bands(problem.shape)),
        value_bands_(count_bands(problem.shape.v_dim)) {
    const int units = lesser(problem.shape.kv_heads, kNarrowHeads) * kMaxBlocks;
    units_ = scratch.take<Unit>(units);
    scorings_ = scratch.take<LaneScoring>(units);
    q_ = scratch.take<Floats>(units * key_bands_ * kQueryBand);
    o_ = scratch.take<Floats>(units * value_bands_ * kOutputBand);
  }

  int count() const { return blocks_; }

  TL_NOINLINE void start(const ItemRows<Keys>& rows, Range own) {
    own_ = own;
    heads_ = rows.heads();
    blocks_ = ceil_div(own.size(), kRows);
    unmasked_ = rows.sight(own).of_all;
    RowWalk walk = rows.walk_from(own.begin);
    for (int row = 0; row < blocks_ * kRows; ++row) {
      const QueryRow query = walk.take();
      for (int i = 0; i < kTokens; ++i) {
        masks_[row / kRows].set(row % kRows * kTokens + i, query.visible);
      }
      for (int head = 0; head < heads_; ++head) {
        const int unit = head * blocks_ + row / kRows;
        Floats* q = q_ + unit * key_bands_ * kQueryBand + row % kRows * kKeyVectors<Keys>;
        rows.fetch_output(query, head);
        for_each_segment(problem_.shape, [&](bool is_of_values, int dim, int first_band) TL_LAMBDA {
          rows.load_segment(rows.query(query, head, is_of_values), dim, q + first_band * kQueryBand,
                            kQueryBand);
        });
        for (int i = 0; i < kTokens && !problem_.scoring.is_plain; ++i) {
          rows.set_scoring(scorings_[unit], row % kRows * kTokens + i, query, head);
        }
      }
    }
    for (int unit = 0; unit < heads_ * blocks_; ++unit) {
      zero(units_[unit].scores, kScoreVectors);
      units_[unit].softmax = {};
    }
    zero(o_, heads_ * blocks_ * value_bands_ * kOutputBand);
  }

  /// From the first `tokens` of a tile's K to P. The mask hides the scores past them.
  TL_NOINLINE void weigh(const Tile& tile, int tokens, Prefetcher& ahead) {
    const int32_t position = tile.tokens.begin;
    problem_.shape.latent ? score<true>(tile, tokens, ahead) : score<false>(tile, tokens, ahead);
    if (!problem_.scoring.is_plain) apply_scoring(position);
    if (!unmasked_.covers({position, position + kNarrowTokens})) apply_mask(position);
    absorb();
    if (TL_SELDOM(problem_.scoring.dropper.is_on)) drop(position);
  }

  /// O = O decay + P V
  void accumulate(const Tile& tile, int tokens, bool short_sweeps, Prefetcher& ahead) {
    // NOLINTNEXTLINE(bugprone-branch-clone): alike only where a short sweep is a whole tile
    short_sweeps || tokens <= kShortSweep ? sweep<kShortSweep>(tile, tokens, ahead)
                                          : sweep<kNarrowTokens>(tile, tokens, ahead);
  }

  /// Meanwhile fetches the same rows of the `next` item.
  TL_NOINLINE void finish(const ItemRows<Keys>& rows, Range tokens,
                          const ItemRows<Keys>& next) const {
    RowWalk walk = rows.walk_from(own_.begin);
    RowWalk next_walk = next.walk_from(own_.begin);
    for (int row = 0; row < own_.size(); ++row) {
      const QueryRow query = walk.take();
      const QueryRow coming = next_walk.take();
      const int lane = row % kRows * kTokens;
      for (int head = 0; head < heads_; ++head) {
        const int unit = head * blocks_ + row / kRows;
        const LaneSoftmax& softmax = units_[unit].softmax;
        next.fetch_query(coming, head);
        rows.template finish<Math>(
            query, head, tokens, {softmax.max[lane], sum_across<kTokens>(softmax.sum)[lane]},
            {o_ + unit * value_bands_ * kOutputBand + row % kRows * 2, kOutputBand});
      }
    }
  }

 private:
  static constexpr int kTokens = kLanes / kRows;
  static constexpr int kScoreVectors = kNarrowTokens / kTokens;
  static constexpr int kMaxBlocks = kRows < 4 ? 1 : kNarrowRows / kRows;
  static constexpr int kAccumulators = kRegisters / 2;
  static constexpr int kShortSweep = greater(64 / kLanes, kTokens);
  static constexpr int kBandBytes = kBandDims * sizeof(T);
  static constexpr int kQueryBand = kRows * kKeyVectors<Keys>;
  static constexpr int kOutputBand = kRows * 2;

  /// A block of rows under one head.
  struct Unit {
    Floats scores[kScoreVectors];
    Floats decay;
    LaneSoftmax softmax;
  };

  /// Fetches a line for each line that is read, where each step of a loop reads kBands bands.
  template <int kBands>
  TL_INLINE static void fetch_for(int step, Prefetcher& prefetcher) {
    constexpr int kBytes = kBands * kBandBytes;
    if (step * kBytes % kCacheLine < kBytes) {
      prefetcher.fetch<CacheLevel::l1, ceil_div(kBytes, kCacheLine)>();
    }
  }

  /// What a dot product needs of the shape, copied so that no store can seem to change it.
  struct Segment {
    const T* const* keys;
    int64_t head_stride;
    int dim;
  };

  /// A latent's score is qv.v + q.k.
  template <bool kIsLatent>
  using Segments = Segment[kIsLatent ? 2 : 1];

  /// S = Q K^T
  template <bool kIsLatent>
  TL_NOINLINE void score(const Tile& tile, int tokens, Prefetcher& ahead) {
    constexpr int kVectors = lesser(kAccumulators / kLanes, kScoreVectors);
    Segments<kIsLatent> segments{{tile.v, problem_.v.head_stride, problem_.shape.v_dim}};
    segments[kIsLatent ? 1 : 0] = {tile.k, problem_.k.head_stride, problem_.shape.k_dim()};
    const int64_t blocks = blocks_;
    const int64_t heads = heads_;
    const int64_t q_vectors = key_bands_ * kQueryBand;
    Prefetcher prefetcher = ahead;
    // A block at a time, so that its q stays in the L1 however many rows and dims there are.
    for (int block = 0; block < blocks; ++block) {
      for (int64_t first = 0; first * kTokens < tokens; first += kVectors) {
        Unit* unit = units_ + block;
        const Floats* q = q_ + block * q_vectors;
        for (int64_t head = 0; head < heads; ++head, unit += blocks, q += blocks * q_vectors) {
          Floats* scores = unit->scores + first;
          dot_rows<Keys, kVectors>(scores, q, segments, first * kTokens, head, prefetcher);
          if constexpr (kHasShortSums<Keys>) {
            if (!are_finite<kVectors>(scores))
              mend<kVectors>(scores, q, segments, first * kTokens, head);
          }
        }
      }
    }
    ahead = prefetcher;
  }

  /// A short sum that overflows stays infinite or NaN. Only such scores are replaced, so that no
  /// score depends on its neighbours.
  template <int kVectors, int kSegments>
  TL_NOINLINE static void mend(Floats* scores, const Floats* q,
                               const Segment (&segments)[kSegments], int64_t first_token,
                               int64_t head) {
    PrefetchList<0> nothing;
    Prefetcher idle = nothing.spread_over(1);
    Floats exact[kVectors];
    dot_rows<typename Keys::Fallback, kVectors>(exact, q, segments, first_token, head, idle);
    for (int i = 0; i < kVectors; ++i) scores[i] = is_finite(scores[i]) ? scores[i] : exact[i];
  }

  template <class Sums, int kVectors, int kSegments>
  TL_INLINE static void dot_rows(Floats* scores, const Floats* q,
                                 const Segment (&segments)[kSegments], int64_t first_token,
                                 int64_t head, Prefetcher& prefetcher) {
    Floats sums[kVectors][kLanes];
    TL_UNROLL for (int i = 0; i < kVectors * kLanes; ++i) sums[i / kLanes][i % kLanes] = Floats{};
    [[maybe_unused]] ShortSums<Sums, kVectors> short_sums;
    TL_UNROLL for (const Segment& segment : segments) {
      const T* const* keys = segment.keys + first_token;
      const int64_t offset = head * segment.head_stride;
      for_each_band(segment.dim, [&](int64_t band, auto dims) TL_LAMBDA {
        if constexpr (kHasShortSums<Sums>) short_sums.make_room(sums);
        TL_UNROLL for (int first = 0; first < kVectors * kTokens; first += 2) {
          // Two tokens at a time, so that q is loaded once for both where it lacks registers.
          Floats k[2][kKeyVectors<Keys>];
          TL_UNROLL for (int j = 0; j < 2; ++j) {
            fetch_for<1>(first + j, prefetcher);
            Keys::load_key(keys[first + j] + (offset + band * kBandDims), dims, k[j]);
          }
          TL_UNROLL for (int i = 0; i < kQueryBand; ++i) {
            const int row = i % kRows;
            const int half = i / kRows;
            const Floats of_q = in_register(q[row * kKeyVectors<Keys> + half]);
            TL_UNROLL for (int token = first; token < first + 2; ++token) {
              Floats& sum = sums[token / kTokens][row * kTokens + token % kTokens];
              sum = Sums::dot(sum, of_q, k[token - first][half]);
            }
          }
        }
        q += kQueryBand;
      });
    }
    TL_UNROLL for (int i = 0; i < kVectors; ++i) {
      if constexpr (kHasShortSums<Sums>) {
        scores[i] = short_sums.total(sums, i);
      } else {
        scores[i] = sum_each(sums[i]);
      }
    }
  }

  TL_INLINE ScoreRun scores_of(int unit, int32_t first_position) const {
    return {units_[unit].scores, kScoreVectors, 1,
            (lane_numbers() & (kTokens - 1)) + first_position, kTokens};
  }

  void apply_scoring(int32_t first_position) {
    for (int unit = 0; unit < heads_ * blocks_; ++unit) {
      scorings_[unit].apply(scores_of(unit, first_position), problem_.scoring);
    }
  }

  void apply_mask(int32_t first_position) {
    for (int unit = 0; unit < heads_ * blocks_; ++unit) {
      masks_[unit % blocks_].apply(scores_of(unit, first_position));
    }
  }

  /// P = exp(S - max), in place of S
  void absorb() {
    const float log2_unit = problem_.scoring.unit.log2;
    for (Unit *unit = units_, *end = unit + heads_ * blocks_; unit < end; ++unit) {
      Floats* scores = unit->scores;
      LaneSoftmax softmax = unit->softmax;
      Floats tile_sum = {};
      Floats tile_max = scores[0];
      TL_UNROLL for (int i = 1; i < kScoreVectors; ++i) tile_max = max(tile_max, scores[i]);
      unit->decay = softmax.raise(max_across<kTokens>(tile_max), log2_unit);
      TL_UNROLL for (int i = 0; i < kScoreVectors; ++i) {
        const Floats weights = exp2(scores[i] - softmax.reference(), log2_unit);
        tile_sum += weights;
        Math::store_neighbours(reinterpret_cast<float*>(scores) + i * kLanes / Math::kPack,
                               weights);
      }
      unit->softmax = {softmax.max, softmax.sum + tile_sum};
    }
  }

  /// As in the wide loop.
  TL_NOINLINE void drop(int32_t first_position) {
    for (int unit = 0; unit < heads_ * blocks_; ++unit) {
      const ScoreRun run = scores_of(unit, first_position);
      Floats masks[kScoreVectors] = {};
      for (int i = 0; i < kScoreVectors; ++i) {
        const Ints is_kept =
            scorings_[unit].keeps(run.positions + i * run.step, problem_.scoring.dropper);
        Math::store_neighbours(reinterpret_cast<float*>(masks) + i * kLanes / Math::kPack,
                               as<Floats>(is_kept));
      }
      for (int i = 0; i < kScoreVectors; ++i)
        run.first[i] = where(as<Ints>(masks[i]), run.first[i]);
    }
  }

  template <int kSweep>
  TL_NOINLINE void sweep(const Tile& tile, int tokens, Prefetcher& ahead) {
    Prefetcher prefetcher = ahead;
    for (int first = 0; first < tokens; first += kSweep) {
      Floats* o = o_;
      Unit* unit = units_;
      for (int head = 0; head < heads_; ++head) {
        for (int block = 0; block < blocks_; ++block, ++unit, o += value_bands_ * kOutputBand) {
          const auto* weights = reinterpret_cast<const float*>(unit->scores);
          add_rows<kSweep>(o, unit->decay, weights + first * kRows / Math::kPack, tile.v + first,
                           head * problem_.v.head_stride, prefetcher);
          unit->decay = splat(1);
        }
      }
    }
    ahead = prefetcher;
  }

  template <int kSweep>
  TL_INLINE void add_rows(Floats* o, const Floats& decay, const float* weights,
                          const T* const* values, int64_t offset, Prefetcher& prefetcher) const {
    constexpr int kSteps = kSweep / Math::kPack;
    constexpr int kStepsPerVector = kTokens / Math::kPack;
    const auto add = [&]<int kBands>(int64_t first, Constant<kBands>, auto dims) TL_LAMBDA {
      add_values<Math, kSteps, kRows, kBands, kOutputBand>(
          o + first * kOutputBand, kSteps, [&](int row) TL_LAMBDA { return decay[row * kTokens]; },
          [&](int row, int64_t step) TL_LAMBDA {
            return weights[(step / kStepsPerVector * kRows + row) * kStepsPerVector +
                           step % kStepsPerVector];
          },
          [&](int64_t step, Floats* v) TL_LAMBDA {
            TL_UNROLL for (int i = 0; i < kBands; ++i) {
              Math::load_values(values + step * Math::kPack, offset + (first + i) * kBandDims, dims,
                                v + 2 * i);
            }
          },
          [&](int step) TL_LAMBDA { fetch_for<kBands * Math::kPack>(step, prefetcher); });
    };
    const int dim = problem_.shape.v_dim;
    for_each_block<lesser(kAccumulators / kRows / 2, 4)>(
        dim / kBandDims, [&](int first, auto bands) TL_LAMBDA { add(first, bands, WholeBand{}); });
    if (dim % kBandDims != 0) add(dim / kBandDims, Constant<1>{}, dim % kBandDims);
  }

  const Problem& problem_;
  int key_bands_;
  int value_bands_;
  Range own_;
  int heads_ = 0;
  int blocks_ = 0;
  Range unmasked_;
  Unit* units_;            // [head][block]
  LaneScoring* scorings_;  // [unit]
  Floats* q_;              // [unit][band][row]
  Floats* o_;              // [unit][band][row]
  LaneMask masks_[kMaxBlocks];
};

}  // namespace trunkline::cpu::TL_ISA
