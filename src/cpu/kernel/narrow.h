// The loop for a few query rows per KV head, where memory is the limit.
//
// An item has all the heads of its tokens and sweeps them a few tokens at a time, so that it reads
// a page nearly in the order of its addresses.
#pragma once

#include "cpu/kernel/itinerary.h"
#include "cpu/kernel/row_blocks.h"

namespace trunkline::cpu::TL_ISA {

template <class Math, class Keys = Math>
class NarrowLoop {
 public:
  NarrowLoop(const Problem& problem, Scratch& scratch)
      : problem_(problem),
        fours_(problem, scratch),
        two_(problem, scratch),
        one_(problem, scratch) {}

  void run(const Job& job, Itinerary& itinerary) {
    const WorkItem* item = itinerary.item();
    const ItemRows<Keys> rows(job, *item);
    start(rows);
    const int blocks = fours_.count() + two_.count() + one_.count();

    // Short sweeps keep closer to the order of addresses, but add to O more often, which costs time
    // and more rounding than an fp32 result should have.
    const bool short_sweeps = blocks == 1 && rows.heads() > 1 &&
                              has_heads_inside_tokens(problem_.v) &&
                              problem_.shape.q_dtype != DType::float32;

    // While a tile's K is read, the scout's V is fetched; while its V is, the scout's next K.
    Tile scout(job, item, itinerary.end());
    const int tile_bytes = rows.heads() * kNarrowTokens * problem_.shape.kv_bytes();
    scout.advance(lesser(kLeadBytes / tile_bytes, kMaxLeadTiles));

    for (Tile tile(job, item, item + 1); tile.exists(); tile.advance()) {
      // A short tile stops early, unless its steps are needed to fetch a longer one.
      const int tokens = greater(tile.tokens.size(), scout.exists() ? scout.tokens.size() : 0);
      const int reads = rows.heads() * blocks * tokens;
      Prefetcher ahead = fetching(scout, Phase::scores, reads);
      for_each_size([&](auto& some) { some.weigh(tile, tokens, ahead); });
      scout.advance();
      ahead = fetching(scout, Phase::values, reads);
      for_each_size([&](auto& some) { some.accumulate(tile, tokens, short_sweeps, ahead); });
    }
    const ItemRows<Keys> next(job, itinerary.next());
    for_each_size([&](auto& some) { some.finish(rows, item->tokens, next); });
  }

 private:
  using T = typename Math::Element;
  using Tile = KvTile<T, kNarrowTokens>;

  // Where tiles are small, the scout runs several ahead, to cover the memory's latency.
  static constexpr int kLeadBytes = 32768;
  static constexpr int kMaxLeadTiles = 8;

  /// Three rows left over are cheaper as a block of four than as two blocks.
  void start(const ItemRows<Keys>& rows) {
    const int count = rows.count();
    const int rest = count % 4 == 3 ? 0 : count % 4;
    if (count > rest) fours_.start(rows, {0, count - rest});
    if (rest == 2) two_.start(rows, {count - rest, count});
    if (rest == 1) one_.start(rows, {count - rest, count});
  }

  template <class Visit>
  TL_INLINE void for_each_size(Visit visit) {
    if (fours_.count() > 0) visit(fours_);
    if (two_.count() > 0) visit(two_);
    if (one_.count() > 0) visit(one_);
  }

  enum class Phase : std::uint8_t { scores, values };

  /// Spreads half of `scout` over a phase: its V or its K, or for a latent half of its tokens.
  /// The phase reads a row of the cache `reads` times.
  Prefetcher fetching(const Tile& scout, Phase phase, int reads) {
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
    const int bands =
        is_scores ? count_key_bands(problem_.shape) : count_bands(problem_.shape.v_dim);
    return ahead_.spread_over(ceil_div(reads * bands * kBandDims * int{sizeof(T)}, kCacheLine));
  }

  const Problem& problem_;
  RowBlocks<Math, Keys, 4> fours_;
  RowBlocks<Math, Keys, 2> two_;
  RowBlocks<Math, Keys, 1> one_;
  PrefetchList<kNarrowHeads * kNarrowTokens> ahead_;
};

}  // namespace trunkline::cpu::TL_ISA
