// The loop for a few query rows per KV head, where memory is the limit.
//
// K and V go from the cache straight to registers, with dims across the lanes. An item has all the
// heads of its tokens, so that it reads a page in one sweep, whichever way the page is laid out.
#pragma once

#include "cpu/kernel/item.h"
#include "cpu/kernel/softmax.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kNarrowRows = TL_NROWS;
constexpr int kNarrowHeads = TL_NHEADS;
constexpr int kNarrowTokens = TL_NTOK;

/// Takes the rows in blocks of kRows. A vector of scores is kRows rows by kTokens tokens.
template <class Math, int kRows>
class NarrowLoop {
 public:
  NarrowLoop(const Shape& shape, Scratch& scratch)
      : key_chunks_(count_chunks(shape.qk_dim)),
        value_vectors_(2 * count_chunks(shape.v_dim)),
        q_(scratch.take<Floats>(kNarrowHeads * kNarrowRows * key_chunks_ * kKeyVectors<Math>)),
        o_(scratch.take<Floats>(kNarrowHeads * kNarrowRows * value_vectors_)) {}

  /// `upcoming` is the item that this thread runs next, if any.
  void run(const Job& job, const WorkItem& item, const WorkItem* upcoming) {
    const Problem& problem = job.problem;
    const ItemRows<Math> rows(job, item);
    const int heads = item.heads.size();
    const int blocks = ceil_div(rows.count(), kRows);
    const Range unmasked = rows.unmasked();
    start(rows, heads, blocks);

    Tile tiles[2];
    tiles[0].find(job, item, item.tokens.begin);
    for (int turn = 0;; turn ^= 1) {
      const Tile& tile = tiles[turn];
      const bool last = tile.tokens.end == item.tokens.end;
      if (!last) {
        look_ahead(job, item, tile.tokens.end, tiles[turn ^ 1]);
      } else if (upcoming != nullptr) {
        look_ahead(job, *upcoming, upcoming->tokens.begin, tiles[turn ^ 1]);
      }
      const bool masked = !unmasked.covers({tile.tokens.begin, tile.tokens.begin + kNarrowTokens});

      // Each stage sweeps all heads, so that one head's chain of latencies hides behind the others.
      for (int head = 0; head < heads; ++head) {
        for (int block = 0; block < blocks; ++block) {
          score(problem, tile, head, head * blocks + block, ceil_div(kTokens, blocks));
        }
      }
      for (int head = 0; head < heads; ++head) {
        for (int block = 0; block < blocks; ++block) {
          if (masked) apply_mask(masks_[block], tile.tokens.begin, head * blocks + block, problem.prescale);
          absorb(head * blocks + block, problem.unit.log2);
        }
      }
      for (int head = 0; head < heads; ++head) {
        for (int block = 0; block < blocks; ++block) {
          accumulate(problem, tile, head, head * blocks + block, blocks);
        }
      }
      if (last) break;
    }
    finish(rows, heads, blocks);
  }

 private:
  using T = typename Math::Element;
  using Tile = KvTile<T, kNarrowTokens>;

  static constexpr int kTokens = kLanes / kRows;
  static constexpr int kScoreVectors = kNarrowTokens / kTokens;
  static constexpr int kBlocks = kRows < 4 ? 1 : kNarrowRows / kRows;
  static constexpr int kUnits = kNarrowHeads * kBlocks;  // a unit is a block of rows under a head
  static constexpr int kAccumulators = kRegisters / 2;

  void start(const ItemRows<Math>& rows, int heads, int blocks) {
    for (int block = 0; block < blocks; ++block) {
      for (int row = 0; row < kRows; ++row) {
        const Range visible = rows.visible(block * kRows + row);
        for (int i = 0; i < kTokens; ++i) masks_[block].set(row * kTokens + i, visible);
        for (int head = 0; head < heads; ++head) {
          rows.load_query(block * kRows + row, head,
                          queries(head * blocks + block) + row * kKeyVectors<Math>,
                          kRows * kKeyVectors<Math>);
        }
      }
    }
    for (int unit = 0; unit < heads * blocks; ++unit) softmax_[unit] = {};
    std::memset(o_, 0, heads * blocks * kRows * value_vectors_ * sizeof(Floats));
  }

  void look_ahead(const Job& job, const WorkItem& item, int32_t begin, Tile& tile) {
    const Problem& problem = job.problem;
    tile.find(job, item, begin);
    const Range heads{0, item.heads.size()};
    next_k_.aim(tile.k, tile.tokens.size(), problem.k, heads, problem.shape.qk_dim);
    next_v_.aim(tile.v, tile.tokens.size(), problem.v, heads, problem.shape.v_dim);
  }

  /// S = Q K^T
  TL_INLINE void score(const Problem& problem, const Tile& tile, int head, int unit, int fetched) {
    constexpr int kAtOnce = lesser(kAccumulators / kLanes, kScoreVectors);
    const int64_t offset = head * problem.k.head_stride;
    const Floats* q = queries(unit);
    for (int first = 0; first < kScoreVectors; first += kAtOnce) {
      next_k_.fetch(fetched * kAtOnce);
      const T* const* keys = tile.k + first * kTokens;
      Floats sums[kAtOnce][kLanes];
      TL_UNROLL for (int i = 0; i < kAtOnce * kLanes; ++i) sums[i / kLanes][i % kLanes] = Floats{};
      for_each_chunk(problem.shape.qk_dim, [&](int64_t chunk, auto dims) TL_LAMBDA {
        Floats k[kAtOnce * kTokens][kKeyVectors<Math>];
        TL_UNROLL for (int token = 0; token < kAtOnce * kTokens; ++token) {
          Math::load_key(keys[token] + offset + chunk * kChunkDims, dims, k[token]);
        }
        TL_UNROLL for (int i = 0; i < kKeyVectors<Math>; ++i) {
          TL_UNROLL for (int row = 0; row < kRows; ++row) {
            const Floats query = q[(chunk * kRows + row) * kKeyVectors<Math> + i];
            TL_UNROLL for (int token = 0; token < kAtOnce * kTokens; ++token) {
              Floats& sum = sums[token / kTokens][row * kTokens + token % kTokens];
              sum = Math::dot(sum, query, k[token][i]);
            }
          }
        }
      });
      TL_UNROLL for (int i = 0; i < kAtOnce; ++i) {
        scores_[unit][first + i] = sum_each(sums[i]);
      }
    }
  }

  void apply_mask(const LaneMask& mask, int32_t first_position, int unit, float prescale) {
    const Ints positions = (lane_numbers() & (kTokens - 1)) + first_position;
    for (int i = 0; i < kScoreVectors; ++i) {
      scores_[unit][i] = mask.apply(scores_[unit][i], positions + i * kTokens, prescale);
    }
  }

  /// P = 2^(S - max), in place of S
  TL_INLINE void absorb(int unit, float scale) {
    Floats* scores = scores_[unit];
    LaneSoftmax softmax = softmax_[unit];
    Floats tile_max = scores[0];
    TL_UNROLL for (int i = 1; i < kScoreVectors; ++i) tile_max = max(tile_max, scores[i]);
    decay_[unit] =
        softmax.raise(across<kTokens>(tile_max, [](Floats a, Floats b) { return max(a, b); }), scale);
    TL_UNROLL for (int i = 0; i < kScoreVectors; ++i) {
      const Floats weights = exp2(scores[i] - softmax.reference(), scale);
      softmax.sum += weights;
      Math::store_neighbours(reinterpret_cast<float*>(scores) + i * kLanes / Math::kPack, weights);
    }
    softmax_[unit] = softmax;
  }

  /// O = O decay + P V
  TL_INLINE void accumulate(const Problem& problem, const Tile& tile, int head, int unit,
                            int blocks) {
    constexpr int kChunksAtOnce = lesser(kAccumulators / kRows / 2, 4);
    constexpr unsigned kSteps = kTokens / Math::kPack;  // in a vector of weights
    const auto* weights = reinterpret_cast<const float*>(scores_[unit]);
    const int dim = problem.shape.v_dim;
    const int fetched = ceil_div(kNarrowTokens * kChunksAtOnce * kChunkDims, dim * blocks);
    const auto add = [&]<int kChunks>(int first, Constant<kChunks>, auto dims) TL_LAMBDA {
      next_v_.fetch(fetched);
      const int64_t offset = head * problem.v.head_stride + first * kChunkDims;
      add_values<Math, kRows, 2 * kChunks>(
          outputs(unit) + 2 * first, value_vectors_, kNarrowTokens / Math::kPack,
          [&](int row) TL_LAMBDA { return decay_[unit][row * kTokens]; },
          [&](int row, size_t step) TL_LAMBDA {
            return weights[(step / kSteps * kRows + row) * kSteps + step % kSteps];
          },
          [&](int step, Floats* v) TL_LAMBDA {
            TL_UNROLL for (int i = 0; i < kChunks; ++i) {
              Math::load_values(tile.v + step * Math::kPack, offset + i * kChunkDims, dims,
                                v + 2 * i);
            }
          });
    };
    for_each_block<kChunksAtOnce>(dim / kChunkDims, [&](int first, auto chunks) TL_LAMBDA {
      add(first, chunks, WholeChunk{});
    });
    if (dim % kChunkDims != 0) add(dim / kChunkDims, Constant<1>{}, dim % kChunkDims);
  }

  void finish(const ItemRows<Math>& rows, int heads, int blocks) {
    for (int head = 0; head < heads; ++head) {
      for (int row = 0; row < rows.count(); ++row) {
        const int unit = head * blocks + row / kRows;
        const int lane = row % kRows * kTokens;
        const Floats sum =
            across<kTokens>(softmax_[unit].sum, [](Floats a, Floats b) { return a + b; });
        rows.finish(row, head, {softmax_[unit].max[lane], sum[lane]},
                    outputs(unit) + row % kRows * value_vectors_);
      }
    }
  }

  Floats* queries(int unit) const { return q_ + unit * key_chunks_ * kRows * kKeyVectors<Math>; }
  Floats* outputs(int unit) const { return o_ + unit * kRows * value_vectors_; }

  int key_chunks_;
  int value_vectors_;
  Floats* q_;  // [unit][chunk][row]
  Floats* o_;  // [unit][row][vector]
  Floats scores_[kUnits][kScoreVectors];
  Floats decay_[kUnits];
  LaneSoftmax softmax_[kUnits];
  LaneMask masks_[kBlocks];
  Prefetcher<kNarrowHeads * kNarrowTokens> next_k_;
  Prefetcher<kNarrowHeads * kNarrowTokens> next_v_;
};

}  // namespace trunkline::cpu::TL_ISA
