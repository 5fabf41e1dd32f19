// The loop for many query rows per KV head, where arithmetic is the limit.
//
// A tile of K and V is converted once, and multiplied with one panel of rows after another. Scores
// are computed transposed, with rows across the lanes, so K needs no transposing and the softmax no
// horizontal operation.
#pragma once

#include "cpu/kernel/item.h"
#include "cpu/kernel/itinerary.h"
#include "cpu/kernel/kv_tile.h"
#include "cpu/kernel/panel.h"
#include "cpu/kernel/scratch.h"
#include "cpu/kernel/softmax.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kWideRows = 256;

template <class Math>
class WideLoop {
 public:
  WideLoop(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        key_vectors_(count_key_bands(problem.shape) * kKeyVectors<Math>),
        value_bands_(count_bands(problem.shape.v_dim)),
        q_(scratch.take<Floats>(kWideRows * key_vectors_)),
        k_(scratch.take<Floats>(kTileTokens * key_vectors_)),
        v_(scratch.take<Floats>(value_bands_ * kValueStride)),
        s_(scratch.take<Floats>(kTileTokens * kPanelVectors)),
        o_(scratch.take<Floats>(value_bands_ * kOutputStride)),
        softmax_(scratch.take<LaneSoftmax>(kRowVectors)) {}

  void run(const Job& job, Itinerary& itinerary) {
    const WorkItem* item = itinerary.item();
    const ItemRows<Math> rows(job, *item);
    const int row_vectors = ceil_div(rows.count(), kLanes);
    for_each_block<kPanelVectors>(
        row_vectors, [&](int first, int vectors) { start_panel(rows, first, vectors); });

    Tile tile(job, item, item + 1);
    while (tile.exists()) {
      const Range part = first_part({tile.tokens.begin, item->tokens.end}, item->chunking);
      clear(rows.count(), row_vectors);
      do {
        const Taken taken = take(tile);
        tile.advance();
        ahead_.clear();
        tile.exists() ? list_ahead(tile) : list_first_tile(job, itinerary.next());
        spread_fetches(taken, row_vectors);
        attend(taken, rows.count());
      } while (tile.exists() && tile.tokens.begin < part.end);

      finish(rows, part, ItemRows<Math>(job, tile.exists() ? kNoItem : itinerary.next()));
    }
  }

 private:
  using T = typename Math::Element;
  using Tile = KvTile<T, kTileTokens>;

  static constexpr int kStepsPerFetch = lesser(32 / (kLanes * Math::kPack), kPanelUnroll);
  static constexpr int kRowVectors = kWideRows / kLanes;

  // In vectors. The padding keeps them off multiples of 4 kB, which meet in one set of the L1.
  static constexpr int kValueStride = 2 * kTileTokens / Math::kPack + 4;
  static constexpr int kOutputStride = 2 * kWideRows + 4;

  /// A tile whose K and V are ready to be multiplied.
  struct Taken {
    int32_t origin;
    Range tokens;

    /// How many of its entries are multiplied for rows that see `visible`. Along the diagonal, rows
    /// so stop at their last key.
    int entries_for(Range visible) const {
      const Range seen = visible.intersect(tokens);
      return seen.empty() ? 0 : round_up(seen.end - origin, kPanelUnroll * Math::kPack);
    }
  };

  Taken take(const Tile& tile) {
    const Taken taken{tile.origin, tile.tokens};
    take_keys(tile, taken.entries_for(tile.tokens));
    take_values(tile, taken.entries_for(tile.tokens));
    return taken;
  }

  TL_NOINLINE void attend(Taken tile, int rows) {
    const int32_t position = tile.origin;
    const int row_vectors = ceil_div(rows, kLanes);
    for_each_block<kPanelVectors>(row_vectors, [&]<int kVectors>(int first, Constant<kVectors>) {
      const int tokens = tile.entries_for(sights_[first].of_any);
      if (tokens == 0) return;
      Floats decay[kVectors];
      score<kVectors>(first, tokens);
      shape_scores(first, kVectors, {position, position + tokens});
      absorb<kVectors>(first, tokens, decay);
      if (TL_SELDOM(problem_.scoring.dropper.is_on))
        drop(first, kVectors, {position, position + tokens});
      accumulate(first * kLanes, lesser(rows - first * kLanes, kVectors * kLanes), tile,
                 reinterpret_cast<const float*>(decay));
    });
  }

  void clear(int rows, int row_vectors) {
    for (int vector = 0; vector < row_vectors; ++vector) softmax_[vector] = {};
    for (int band = 0; band < value_bands_; ++band) {
      zero(o_ + band * kOutputStride, 2 * rows);
    }
  }

  /// Transposes a panel's rows of q. An item's rows lie in pieces too short for the hardware to
  /// foresee, so their outputs are fetched here, and their q as the item before finishes.
  TL_NOINLINE void start_panel(const ItemRows<Math>& rows, int first, int vectors) {
    constexpr int kRows = kPanelVectors * kLanes;
    const Range own{first * kLanes, (first + vectors) * kLanes};
    const void* segments[2][kRows];
    int32_t begins[kRows];
    int32_t ends[kRows];
    int32_t reach = 0;
    RowWalk walk = rows.walk_from(own.begin);
    for (int row = own.begin, i = 0; row < own.end; ++row, ++i) {
      const QueryRow query = walk.take();
      rows.fetch_output(query, 0);
      segments[0][i] = rows.query(query, 0, false);
      if (problem_.shape.latent) segments[1][i] = rows.query(query, 0, true);
      begins[i] = query.visible.begin;
      ends[i] = query.visible.end;
      reaches_[row] = reach = greater(reach, query.visible.end);
      if (!problem_.scoring.is_plain)
        rows.set_scoring(scorings_[row / kLanes], row % kLanes, query, 0);
    }
    for (int i = 0; i < vectors; ++i) {
      masks_[first + i] = {load<Ints>(begins + i * kLanes), load<Ints>(ends + i * kLanes)};
      for_each_segment(problem_.shape, [&](bool is_of_values, int dim, int first_band) {
        place_queries(rows, segments[is_of_values] + i * kLanes, dim,
                      queries(first) + first_band * kKeyVectors<Math> * kLanes * vectors + i,
                      vectors);
      });
    }
    sights_[first] = rows.sight(own);
  }

  void place_queries(const ItemRows<Math>& rows, const void* const* q, int dim, Floats* to,
                     int stride) {
    const auto place = [&]<class Loaded>(Loaded, int loaded_dim, auto row_at) TL_LAMBDA {
      const typename Loaded::Element* lanes[kLanes];
      for (int i = 0; i < kLanes; ++i)
        lanes[i] = static_cast<const typename Loaded::Element*>(row_at(i));
      place_in_panel<Loaded>(lanes, loaded_dim, to, stride);
    };
    if (rows.is_like_keys()) {
      place(Math{}, dim, [&](int lane) { return q[lane]; });
    } else {
      place(Widened<float>{}, round_up(dim, kBandDims), [&](int lane) -> const void* {
        Floats* room = k_ + lane * key_vectors_;  // free until the first tile
        rows.load_segment(q[lane], dim, room, 2);
        return room;
      });
    }
  }

  TL_NOINLINE void finish(const ItemRows<Math>& rows, Range part, const ItemRows<Math>& next) {
    RowWalk walk = rows.walk_from(0);
    RowWalk next_walk = next.walk_from(0);
    Prefetcher prefetcher = prefetcher_.hurried();
    for (unsigned row = 0, count = rows.count(); row < count; ++row) {
      next.fetch_query(next_walk.take(), 0);
      // A short tile has too few products to fetch all of the next.
      for (int band = 0; band < value_bands_ && !prefetcher.is_done(); ++band) {
        prefetcher.fetch<CacheLevel::l2>();
      }
      const LaneSoftmax& softmax = softmax_[row / kLanes];
      rows.template finish<Math>(walk.take(), 0, part,
                                 {softmax.max[row % kLanes], softmax.sum[row % kLanes]},
                                 {o_ + 2 * row, kOutputStride});
    }
  }

  TL_NOINLINE void take_keys(const Tile& tile, int tokens) {
    for_each_segment(problem_.shape, [&](bool is_of_values, int dim, int first_band) TL_LAMBDA {
      const T* const* from = is_of_values ? tile.v : tile.k;
      const void** keys = keys_[is_of_values];
      Floats* room = k_ + first_band * kKeyVectors<Math>;
      for (int token = 0, stride = key_vectors_; token < tokens; ++token, room += stride) {
        keys[token] = take_key<Math>(from[token], dim, room);
      }
      pad_keys(keys, tokens);
    });
  }

  TL_NOINLINE void take_values(const Tile& tile, int tokens) {
    TL_ISA::take_values<Math, kValueStride>(tile.v, tokens, problem_.shape.v_dim, v_);
  }

  void list_ahead(const Tile& tile) { tile.list_rows(ahead_, {0, tile.tokens.size()}, 1); }

  void list_first_tile(const Job& job, const WorkItem& item) {
    if (!item.tokens.empty()) list_ahead(Tile(job, &item, &item + 1));
  }

  /// Spreads the fetching of what is listed over most of the products of `tile`.
  TL_NOINLINE void spread_fetches(Taken tile, int row_vectors) {
    int scores = 0;
    for_each_block<kPanelVectors>(row_vectors, [&](int first, int vectors) {
      scores += vectors * kLanes * tile.entries_for(sights_[first].of_any);
    });
    const int dots = scores * (key_vectors_ + value_bands_ * kKeyVectors<Math>);
    prefetcher_ = ahead_.spread_over(dots / (kPanelAccumulators * kStepsPerFetch) * 7 / 8 + 1);
  }

  template <int kLines = 1>
  TL_INLINE static auto fetch_with(Prefetcher& prefetcher) {
    return [&](int step) TL_LAMBDA {
      if (step % kStepsPerFetch == 0) prefetcher.fetch<CacheLevel::l2, kLines>();
    };
  }

  /// S^T = K Q^T, for kVectors vectors of rows from `first`
  template <int kVectors>
  TL_NOINLINE void score(int first, int tokens) {
    // One vector of rows has fewer products than the next tile has lines.
    constexpr int kLines = kVectors == 1 ? 2 : 1;
    Prefetcher prefetcher = prefetcher_;
    for (int token = 0; token < tokens; token += kDotTokens<kVectors>) {
      PanelDots<Math, kVectors> dots;
      for_each_segment(problem_.shape, [&](bool is_of_values, int dim, int first_band) TL_LAMBDA {
        const Floats* q = queries(first) + first_band * kBandDims / Math::kPack * kVectors;
        dots.add(keys_[is_of_values] + token, q, count_steps<Math>(dim),
                 fetch_with<kLines>(prefetcher));
      });
      dots.store(scores(token));
    }
    prefetcher_ = prefetcher;
  }

  void shape_scores(int first, int vectors, Range tile) {
    for (int i = 0; i < vectors; ++i) {
      const ScoreRun run{s_ + i, tile.size(), kPanelVectors, Ints{} + tile.begin, 1};
      if (!problem_.scoring.is_plain) scorings_[first + i].apply(run, problem_.scoring);
      if (!sights_[first].of_all.covers(tile)) masks_[first + i].apply(run);
    }
  }

  /// P^T = exp(S^T - max), in place of S^T
  template <int kVectors>
  TL_NOINLINE void absorb(int first, int tokens, Floats* decay) {
    const float log2_unit = problem_.scoring.unit.log2;
    Floats* s = s_;
    Floats tile_max[kVectors];
    TL_UNROLL for (int i = 0; i < kVectors; ++i) tile_max[i] = splat(-kInfinity);
    for (int token = 0; token < tokens; token += 2) {
      TL_UNROLL for (int i = 0; i < kVectors; ++i) {
        tile_max[i] = max(tile_max[i], max(scores(token)[i], scores(token + 1)[i]));
      }
    }
    Floats reference[kVectors];
    Floats sum[kVectors];
    TL_UNROLL for (int i = 0; i < kVectors; ++i) {
      decay[i] = softmax_[first + i].raise(tile_max[i], log2_unit);
      reference[i] = softmax_[first + i].reference();
      sum[i] = Floats{};
    }
    for (int step = 0; step < tokens / Math::kPack; ++step) {
      TL_UNROLL for (int i = 0; i < kVectors; ++i) {
        Floats weights[Math::kPack];
        TL_UNROLL for (int j = 0; j < Math::kPack; ++j) {
          weights[j] =
              exp2(s[(step * Math::kPack + j) * kPanelVectors + i] - reference[i], log2_unit);
          sum[i] += weights[j];
        }
        s[step * kPanelVectors + i] = Math::pack(weights);
      }
    }
    TL_UNROLL for (int i = 0; i < kVectors; ++i) softmax_[first + i].sum += sum[i];
  }

  /// After the sum is taken, since a dropped weight still counts in it.
  TL_NOINLINE void drop(int first, int vectors, Range tile) {
    for (int i = 0; i < vectors; ++i) {
      KeptRun kept(scorings_[first + i], problem_.scoring.dropper);
      for (int step = 0; step < tile.size() / Math::kPack; ++step) {
        Floats masks[Math::kPack];  // all ones are a NaN, which packs to all ones
        for (int j = 0; j < Math::kPack; ++j)
          masks[j] = as<Floats>(kept.at(tile.begin + step * Math::kPack + j));
        scores(step)[i] = where(as<Ints>(Math::pack(masks)), scores(step)[i]);
      }
    }
  }

  /// O = O decay + P V, for the panel's `rows` rows from `first_row`
  TL_NOINLINE void accumulate(int first_row, int rows, Taken tile, const float* decay) {
    const int32_t end = sights_[first_row / kLanes].of_any.end;
    int steps[kPanelVectors * kLanes];
    for (int row = 0; row < rows; ++row) {
      steps[row] = tile.entries_for({0, lesser(reaches_[first_row + row], end)}) / Math::kPack;
    }
    Prefetcher prefetcher = prefetcher_;
    add_weighted_values<Math, kOutputStride, kValueStride>(
        o_ + 2 * first_row, rows, v_, value_bands_,
        [&](Range block) TL_LAMBDA {
          return Range{0, steps[block.end - 1]};
        },
        [=](int row) TL_LAMBDA { return decay[row]; },
        Weights<1, kPanelVectors * kLanes>{reinterpret_cast<const float*>(s_)},
        fetch_with(prefetcher));
    prefetcher_ = prefetcher;
  }

  Floats* queries(int first_vector) const { return q_ + first_vector * key_vectors_ * kLanes; }
  Floats* scores(int token) const { return s_ + token * kPanelVectors; }

  const Problem& problem_;
  int key_vectors_;
  int value_bands_;
  Floats* q_;  // [panel][step][vector of rows]
  Floats* k_;  // [token][vector of dims]
  Floats* v_;  // [band][step][2]
  Floats* s_;  // [token][vector of rows]
  Floats* o_;  // [band][row][2]
  LaneSoftmax* softmax_;
  const void* keys_[2][kTileTokens];  // by segment
  LaneMask masks_[kRowVectors];
  LaneScoring scorings_[kRowVectors];
  typename ItemRows<Math>::Sight sights_[kRowVectors];  // at each panel's first
  int32_t
      reaches_[kWideRows];  // past the last key that a row, or an earlier one of its panel, sees
  PrefetchList<2 * kTileTokens> ahead_;
  Prefetcher prefetcher_;
};

}  // namespace trunkline::cpu::TL_ISA
