// The loop for many query rows per KV head, where arithmetic is the limit.
//
// A tile of K and V is converted once, and multiplied with one panel of rows after another. Scores
// are computed transposed, with rows across the lanes, so K needs no transposing and the softmax no
// horizontal operation.
#pragma once

#include "cpu/kernel/item.h"
#include "cpu/kernel/softmax.h"

namespace trunkline::cpu::TL_ISA {

constexpr int kWideRows = TL_WROWS;
constexpr int kWideTokens = TL_WTOK;  // a multiple of every block of tokens in `score`

template <class Math>
class WideLoop {
 public:
  WideLoop(const Shape& shape, Scratch& scratch)
      : key_vectors_(count_chunks(shape.qk_dim) * kKeyVectors<Math>),
        value_chunks_(count_chunks(shape.v_dim)),
        q_(scratch.take<Floats>(kWideRows * key_vectors_)),
        k_(scratch.take<Floats>(kWideTokens * key_vectors_)),
        v_(scratch.take<Floats>(value_chunks_ * kChunkStride)),
        s_(scratch.take<Floats>(kWideTokens * kPanelVectors)),
        o_(scratch.take<Floats>(kWideRows * 2 * value_chunks_)) {}

  void run(const Job& job, const WorkItem& item, const WorkItem* upcoming) {
    const Problem& problem = job.problem;
    const ItemRows<Math> rows(job, item);
    const int row_vectors = ceil_div(rows.count(), kLanes);
    const Range unmasked = rows.unmasked();
    start(rows, row_vectors);

    tile_.find(job, item, item.tokens.begin);
    for (bool last = false; !last;) {
      const Range tokens = tile_.tokens;
      convert_tile(problem.shape);
      last = tokens.end == item.tokens.end;
      if (!last) {
        look_ahead(job, item, tokens.end);
      } else if (upcoming != nullptr) {
        look_ahead(job, *upcoming, upcoming->tokens.begin);
      }
      const int count = round_up(tokens.size(), kTokenMultiple);
      const bool masked = !unmasked.covers({tokens.begin, tokens.begin + count});

      for_each_block<kPanelVectors>(row_vectors, [&]<int kVectors>(int first, Constant<kVectors>) {
        Floats decay[kVectors];
        score<kVectors>(first, count);
        if (masked) apply_mask<kVectors>(first, tokens.begin, count, problem.prescale);
        absorb<kVectors>(first, count, problem.unit.log2, decay);
        accumulate(first * kLanes, lesser(rows.count() - first * kLanes, kVectors * kLanes), count,
                   reinterpret_cast<const float*>(decay));
      });
    }

    for (int row = 0; row < rows.count(); ++row) {
      const LaneSoftmax& softmax = softmax_[row / kLanes];
      rows.finish(row, 0, {softmax.max[row % kLanes], softmax.sum[row % kLanes]}, outputs(row));
    }
  }

 private:
  using T = typename Math::Element;

  // Three quarters of the registers accumulate; the rest hold one row of B and one operand of A.
  static constexpr int kAccumulators = kRegisters * 3 / 4;
  static constexpr int kPanelVectors = kRegisters == 32 ? 4 : 3;
  static constexpr int kValueRows = 6;
  static constexpr int kValueChunks = kAccumulators / kValueRows / 2;
  static constexpr int kTokenMultiple = 2;
  static constexpr int kSteps = kWideTokens / Math::kPack;
  static constexpr int kChunkStride = 2 * kSteps + 2;  // off a multiple of 4 kB, for the L1's sets

  void start(const ItemRows<Math>& rows, int row_vectors) {
    for (int vector = 0; vector < row_vectors; ++vector) {
      // The buffer for K is free until the first tile.
      for (int lane = 0; lane < kLanes; ++lane) {
        rows.load_query(vector * kLanes + lane, 0, k_ + lane * key_vectors_, kKeyVectors<Math>);
        masks_[vector].set(lane, rows.visible(vector * kLanes + lane));
      }
      for (int i = 0; i < key_vectors_; ++i) {
        Floats block[kLanes];
        TL_UNROLL for (int lane = 0; lane < kLanes; ++lane) block[lane] = k_[lane * key_vectors_ + i];
        transpose(block);
        Floats* to = queries(vector) + i * kLanes;
        TL_UNROLL for (int lane = 0; lane < kLanes; ++lane) to[lane] = block[lane];
      }
      softmax_[vector] = {};
    }
    std::memset(o_, 0, rows.count() * 2 * value_chunks_ * sizeof(Floats));
    // Enough to fetch a whole tile in the first three quarters of the work on the one before.
    fetched_ = ceil_div(kAccumulators * 4, row_vectors * 3);
  }

  void convert_tile(const Shape& shape) {
    const int count = round_up(tile_.tokens.size(), kTokenMultiple);
    for (int token = 0; token < lesser(round_up(count, kAccumulators), kWideTokens); ++token) {
      const T* from = tile_.k[token];
      Floats* to = k_ + token * key_vectors_;
      for_each_chunk(shape.qk_dim, [&](int chunk, auto dims) TL_LAMBDA {
        Math::load_key(from + chunk * kChunkDims, dims, to + chunk * kKeyVectors<Math>);
      });
    }
    for (int step = 0; step < count / Math::kPack; ++step) {
      Floats* to = v_ + 2 * step;
      for_each_chunk(shape.v_dim, [&](int chunk, auto dims) TL_LAMBDA {
        Math::load_values(tile_.v + step * Math::kPack, chunk * kChunkDims, dims,
                          to + chunk * kChunkStride);
      });
    }
  }

  void look_ahead(const Job& job, const WorkItem& item, int32_t begin) {
    const Problem& problem = job.problem;
    tile_.find(job, item, begin);
    next_k_.aim(tile_.k, tile_.tokens.size(), problem.k, {0, 1}, problem.shape.qk_dim);
    next_v_.aim(tile_.v, tile_.tokens.size(), problem.v, {0, 1}, problem.shape.v_dim);
  }

  /// S^T = K Q^T, for kVectors vectors of rows from `first`
  template <int kVectors>
  void score(int first, int count) {
    constexpr int kTokens = kAccumulators / kVectors;
    const int steps = key_vectors_ * kLanes;
    const Floats* q = queries(first);
    for (int token = 0; token < count; token += kTokens) {
      next_k_.fetch(fetched_);
      const auto* k = reinterpret_cast<const float*>(k_ + token * key_vectors_);
      Floats c[kTokens][kVectors];
      TL_UNROLL for (int i = 0; i < kAccumulators; ++i) c[i / kVectors][i % kVectors] = Floats{};
      multiply_add<Math>(
          c, steps, [&](int64_t row, int64_t step) TL_LAMBDA { return k[row * steps + step]; },
          [&](int64_t step, Floats* b) TL_LAMBDA {
            TL_UNROLL for (int64_t i = 0; i < kVectors; ++i) b[i] = q[i * steps + step];
          });
      Floats* s = scores(token);
      TL_UNROLL for (int i = 0; i < kAccumulators; ++i) {
        s[i / kVectors * kPanelVectors + i % kVectors] = c[i / kVectors][i % kVectors];
      }
    }
  }

  template <int kVectors>
  void apply_mask(int first, int32_t first_position, int count, float prescale) {
    for (int token = 0; token < count; ++token) {
      for (int i = 0; i < kVectors; ++i) {
        Floats& s = scores(token)[i];
        s = masks_[first + i].apply(s, Ints{} + (first_position + token), prescale);
      }
    }
  }

  /// P^T = 2^(S^T - max), in place of S^T
  template <int kVectors>
  void absorb(int first, int count, float scale, Floats* decay) {
    Floats tile_max[kVectors];
    TL_UNROLL for (int i = 0; i < kVectors; ++i) tile_max[i] = splat(-kInfinity);
    for (int token = 0; token < count; ++token) {
      TL_UNROLL for (int i = 0; i < kVectors; ++i) tile_max[i] = max(tile_max[i], scores(token)[i]);
    }
    Floats reference[kVectors];
    Floats sum[kVectors];
    TL_UNROLL for (int i = 0; i < kVectors; ++i) {
      decay[i] = softmax_[first + i].raise(tile_max[i], scale);
      reference[i] = softmax_[first + i].reference();
      sum[i] = Floats{};
    }
    Floats* s = s_;
    for (int step = 0; step < count / Math::kPack; ++step) {
      TL_UNROLL for (int i = 0; i < kVectors; ++i) {
        Floats weights[Math::kPack];
        TL_UNROLL for (int j = 0; j < Math::kPack; ++j) {
          weights[j] = exp2(s[(step * Math::kPack + j) * kPanelVectors + i] - reference[i], scale);
          sum[i] += weights[j];
        }
        s[step * kPanelVectors + i] = Math::pack(weights);
      }
    }
    TL_UNROLL for (int i = 0; i < kVectors; ++i) softmax_[first + i].sum += sum[i];
  }

  /// O = O decay + P V, for the panel's `rows` rows from `first_row`
  void accumulate(int first_row, int rows, int count, const float* decay) {
    const auto* p = reinterpret_cast<const float*>(s_);
    for_each_block<kValueChunks>(value_chunks_, [&]<int kChunks>(int chunk, Constant<kChunks>) {
      const Floats* v = v_ + chunk * kChunkStride;
      for_each_block<kValueRows>(rows, [&]<int kRows>(int row, Constant<kRows>) {
        next_v_.fetch(fetched_);
        add_values<Math, kRows, 2 * kChunks>(
            outputs(first_row + row) + 2 * chunk, 2 * value_chunks_, count / Math::kPack,
            [&](int i) TL_LAMBDA { return decay[row + i]; },
            [&](int64_t i, int64_t step) TL_LAMBDA {
              return p[step * kPanelVectors * kLanes + row + i];
            },
            [&](int64_t step, Floats* b) TL_LAMBDA {
              TL_UNROLL for (int i = 0; i < 2 * kChunks; ++i) {
                b[i] = v[i / 2 * kChunkStride + 2 * step + i % 2];
              }
            });
      });
    });
  }

  Floats* queries(int row_vector) const { return q_ + row_vector * key_vectors_ * kLanes; }
  Floats* scores(int token) const { return s_ + token * kPanelVectors; }
  Floats* outputs(int row) const { return o_ + row * 2 * value_chunks_; }

  int key_vectors_;
  int value_chunks_;
  Floats* q_;  // [vector of rows][step]
  Floats* k_;  // [token][vector]
  Floats* v_;  // [chunk][step][2]
  Floats* s_;  // [token][vector of rows]
  Floats* o_;  // [row][vector]
  LaneSoftmax softmax_[kWideRows / kLanes];
  LaneMask masks_[kWideRows / kLanes];
  KvTile<T, kWideTokens> tile_;
  Prefetcher<kWideTokens> next_k_;
  Prefetcher<kWideTokens> next_v_;
  int fetched_ = 0;  // rows of the next tile, per block of a product
};

}  // namespace trunkline::cpu::TL_ISA
