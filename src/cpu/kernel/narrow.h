// The loop for a few query rows per KV head, where memory is the limit.
//
// K and V go from the cache straight to registers, with dims across the lanes. An item has all the
// heads of its tokens and sweeps them a few tokens at a time, so that it reads a page nearly in the
// order of its addresses.
#pragma once

#include "cpu/kernel/item.h"
#include "cpu/kernel/softmax.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kNarrowRows = 16;
constexpr int kNarrowHeads = 32;
constexpr int kNarrowTokens = 16;

/// Takes the rows in blocks of kRows. A vector of scores is kRows rows by kTokens tokens. `Keys`
/// is the arithmetic of Q K^T, and `Math` that of P V.
template <class Math, int kRows, class Keys = Math>
class NarrowLoop {
 public:
  NarrowLoop(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        key_bands_(count_key_bands(problem.shape)),
        value_bands_(count_bands(problem.shape.v_dim)) {
    const int units = lesser(problem.shape.kv_heads, kNarrowHeads) * kMaxBlocks;
    units_ = scratch.take<Unit>(units);
    scorings_ = scratch.take<LaneScoring>(units);
    q_ = scratch.take<Floats>(units * key_bands_ * kQueryBand);
    o_ = scratch.take<Floats>(units * value_bands_ * kOutputBand);
  }

  /// The items from `item` to `end` are this thread's next.
  void run(const Job& job, const WorkItem* item, const WorkItem* end) {
    const ItemRows<Keys> rows(job, *item);
    const Range unmasked = rows.sight({0, rows.count()}).of_all;
    heads_ = item->heads.size();
    blocks_ = ceil_div(rows.count(), kRows);
    start(rows);

    // Short sweeps keep closer to the order of addresses, but add to O more often, which costs time
    // and more rounding than an fp32 result should have.
    const bool short_sweeps = blocks_ == 1 && heads_ > 1 && has_heads_inside_tokens(problem_.v) &&
                              problem_.shape.q_dtype != DType::float32;

    // While a tile's K is read, the scout's V is fetched; while its V is, the scout's next K.
    Tile scout(job, item, end);
    const int tile_bytes = heads_ * kNarrowTokens * problem_.shape.kv_bytes();
    scout.advance(lesser(kLeadBytes / tile_bytes, kMaxLeadTiles));

    for (Tile tile(job, item, item + 1); tile.exists(); tile.advance()) {
      // A short tile stops early, unless its steps are needed to fetch a longer one.
      tokens_ = greater(tile.tokens.size(), scout.exists() ? scout.tokens.size() : 0);
      score(tile, fetching(scout, Phase::scores));
      const int32_t position = tile.tokens.begin;
      if (!problem_.scoring.is_plain) apply_scoring(position);
      if (!unmasked.covers({position, position + kNarrowTokens})) apply_mask(position);
      absorb();
      if (TL_SELDOM(problem_.scoring.dropper.is_on)) drop(position);
      scout.advance();
      const Prefetcher keys = fetching(scout, Phase::values);
      const bool is_short = short_sweeps || tokens_ <= kShortSweep;
      // NOLINTNEXTLINE(bugprone-branch-clone): alike only where a short sweep is a whole tile
      is_short ? accumulate<kShortSweep>(tile, keys) : accumulate<kNarrowTokens>(tile, keys);
    }
    finish(rows, item->tokens);
  }

 private:
  using T = typename Math::Element;
  using Tile = KvTile<T, kNarrowTokens>;

  static constexpr int kTokens = kLanes / kRows;
  static constexpr int kScoreVectors = kNarrowTokens / kTokens;
  static constexpr int kMaxBlocks = kRows < 4 ? 1 : kNarrowRows / kRows;
  static constexpr int kAccumulators = kRegisters / 2;
  static constexpr int kShortSweep = greater(64 / kLanes, kTokens);
  // Where tiles are small, the scout runs several ahead, to cover the memory's latency.
  static constexpr int kLeadBytes = 32768;
  static constexpr int kMaxLeadTiles = 8;
  static constexpr int kBandBytes = kBandDims * sizeof(T);
  static constexpr int kQueryBand = kRows * kKeyVectors<Keys>;
  static constexpr int kOutputBand = kRows * 2;

  /// For a product that is unrolled whole, which the compiler would reorder until it spills.
  struct InOrder {
    TL_INLINE static Floats dot(Floats sum, Floats a, Floats b) {
      return in_register(Math::dot(sum, a, b));
    }
  };

  /// A block of rows under one head.
  struct Unit {
    Floats scores[kScoreVectors];
    Floats decay;
    LaneSoftmax softmax;
  };

  void start(const ItemRows<Keys>& rows) {
    for (int row = 0; row < blocks_ * kRows; ++row) {
      const QueryRow query = rows.locate(row);
      for (int i = 0; i < kTokens; ++i) {
        masks_[row / kRows].set(row % kRows * kTokens + i, query.visible);
      }
      for (int head = 0; head < heads_; ++head) {
        const int unit = head * blocks_ + row / kRows;
        Floats* q = q_ + unit * key_bands_ * kQueryBand + row % kRows * kKeyVectors<Keys>;
        rows.load_query(query, head, q, kQueryBand);
        for (int i = 0; i < kTokens && !problem_.scoring.is_plain; ++i) {
          rows.set_scoring(scorings_[unit], row % kRows * kTokens + i, query, head);
        }
      }
    }
    for (int unit = 0; unit < heads_ * blocks_; ++unit) units_[unit] = Unit{};
    std::memset(o_, 0, heads_ * blocks_ * value_bands_ * kOutputBand * sizeof(Floats));
  }

  enum class Phase : std::uint8_t { scores, values };

  /// Spreads half of `scout` over a phase: its V or its K, or for a latent half of its tokens.
  Prefetcher fetching(const Tile& scout, Phase phase) {
    const bool is_scores = phase == Phase::scores;
    ahead_.clear();
    if (scout.exists() && problem_.shape.latent) {
      const int half = scout.tokens.size() / 2;
      scout.list_rows(ahead_, is_scores ? Range{half, scout.tokens.size()} : Range{0, half},
                      scout.heads());
    } else if (scout.exists()) {
      ahead_.add(is_scores ? scout.v : scout.k, scout.tokens.size(),
                 is_scores ? problem_.v : problem_.k, scout.heads(),
                 is_scores ? problem_.shape.v_dim : problem_.shape.qk_dim);
    }
    const int bands = is_scores ? key_bands_ : value_bands_;
    return ahead_.spread_over(
        ceil_div(heads_ * blocks_ * tokens_ * bands * kBandBytes, kCacheLine));
  }

  /// Fetches a line for each line that is read, where each step of a loop reads kBands bands.
  template <int kBands>
  TL_INLINE static void fetch_for(int step, Prefetcher& prefetcher) {
    constexpr int kBytes = kBands * kBandBytes;
    if (step * kBytes % kCacheLine < kBytes) {
      prefetcher.fetch<CacheLevel::l1, ceil_div(kBytes, kCacheLine)>();
    }
  }

  /// S = Q K^T
  TL_NOINLINE void score(const Tile& tile, const Prefetcher& ahead) {
    constexpr int kVectors = lesser(kAccumulators / kLanes, kScoreVectors);
    Prefetcher prefetcher = ahead;
    // A block at a time, so that its q stays in the L1 however many rows and dims there are.
    for (int block = 0; block < blocks_; ++block) {
      for (int first = 0; first * kTokens < tokens_; first += kVectors) {
        for (int head = 0, unit = block; head < heads_; ++head, unit += blocks_) {
          Floats* scores = units_[unit].scores + first;
          const Floats* q = q_ + unit * key_bands_ * kQueryBand;
          dot_rows<Keys, kVectors>(scores, q, tile, first * kTokens, head, prefetcher);
          if constexpr (kHasShortSums<Keys>) {
            if (!are_finite<kVectors>(scores))
              mend<kVectors>(scores, q, tile, first * kTokens, head);
          }
        }
      }
    }
  }

  /// A short sum that overflows stays infinite or NaN. Only such scores are replaced, so that no
  /// score depends on its neighbours.
  template <int kVectors>
  TL_NOINLINE void mend(Floats* scores, const Floats* q, const Tile& tile, int first_token,
                        int head) const {
    PrefetchList<0> nothing;
    Prefetcher idle = nothing.spread_over(1);
    Floats exact[kVectors];
    dot_rows<typename Keys::Fallback, kVectors>(exact, q, tile, first_token, head, idle);
    for (int i = 0; i < kVectors; ++i) scores[i] = is_finite(scores[i]) ? scores[i] : exact[i];
  }

  template <class Sums, int kVectors>
  TL_INLINE void dot_rows(Floats* scores, const Floats* q, const Tile& tile, int first_token,
                          int head, Prefetcher& prefetcher) const {
    Floats sums[kVectors][kLanes];
    TL_UNROLL for (int i = 0; i < kVectors * kLanes; ++i) sums[i / kLanes][i % kLanes] = Floats{};
    [[maybe_unused]] ShortSums<Sums, kVectors> short_sums;
    for_each_segment(problem_.shape, [&](bool is_of_values, int dim, int first_band) TL_LAMBDA {
      const T* const* keys = (is_of_values ? tile.v : tile.k) + first_token;
      const int64_t offset = head * (is_of_values ? problem_.v : problem_.k).head_stride;
      const Floats* part = q + first_band * kQueryBand;
      for_each_band(dim, [&](int64_t band, auto dims) TL_LAMBDA {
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
            const Floats of_q =
                in_register(part[band * kQueryBand + row * kKeyVectors<Keys> + half]);
            TL_UNROLL for (int token = first; token < first + 2; ++token) {
              Floats& sum = sums[token / kTokens][row * kTokens + token % kTokens];
              sum = Sums::dot(sum, of_q, k[token - first][half]);
            }
          }
        }
      });
    });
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
    const float scale = problem_.scoring.unit.log2;
    for (Unit *unit = units_, *end = unit + heads_ * blocks_; unit < end; ++unit) {
      Floats* scores = unit->scores;
      LaneSoftmax softmax = unit->softmax;
      Floats tile_sum = {};
      Floats tile_max = scores[0];
      TL_UNROLL for (int i = 1; i < kScoreVectors; ++i) tile_max = max(tile_max, scores[i]);
      unit->decay = softmax.raise(max_across<kTokens>(tile_max), scale);
      TL_UNROLL for (int i = 0; i < kScoreVectors; ++i) {
        const Floats weights = exp2(scores[i] - softmax.reference(), scale);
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

  /// O = O decay + P V
  template <int kSweep>
  TL_NOINLINE void accumulate(const Tile& tile, const Prefetcher& ahead) {
    Prefetcher prefetcher = ahead;
    for (int first = 0; first < tokens_; first += kSweep) {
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
  }

  template <int kSweep>
  TL_INLINE void add_rows(Floats* o, const Floats& decay, const float* weights,
                          const T* const* values, int64_t offset, Prefetcher& prefetcher) const {
    constexpr int kSteps = kSweep / Math::kPack;
    constexpr int kStepsPerVector = kTokens / Math::kPack;
    const auto add = [&]<int kBands>(int64_t first, Constant<kBands>, auto dims) TL_LAMBDA {
      add_values<InOrder, kSteps, kRows, kBands, kOutputBand>(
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

  void finish(const ItemRows<Keys>& rows, Range tokens) const {
    for (int row = 0; row < rows.count(); ++row) {
      const QueryRow query = rows.locate(row);
      const int lane = row % kRows * kTokens;
      for (int head = 0; head < heads_; ++head) {
        const int unit = head * blocks_ + row / kRows;
        const LaneSoftmax& softmax = units_[unit].softmax;
        rows.finish(query, head, tokens,
                    {softmax.max[lane], sum_across<kTokens>(softmax.sum)[lane]},
                    o_ + unit * value_bands_ * kOutputBand + row % kRows * 2, kOutputBand);
      }
    }
  }

  const Problem& problem_;
  int key_bands_;
  int value_bands_;
  int heads_ = 0;
  int blocks_ = 0;
  int tokens_ = 0;         // of the tile, that are multiplied. The mask hides the scores past them.
  Unit* units_;            // [head][block]
  LaneScoring* scorings_;  // [unit]
  Floats* q_;              // [unit][band][row]
  Floats* o_;              // [unit][band][row]
  LaneMask masks_[kMaxBlocks];
  PrefetchList<kNarrowHeads * kNarrowTokens> ahead_;
};

}  // namespace trunkline::cpu::TL_ISA
