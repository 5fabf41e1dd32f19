// A task of the backward pass: the five products of core/backward.h, a tile of keys at a time.
//
// As in the wide loop, scores are transposed, so each query's terms stay in its lane. dQ takes each
// panel's dS at once. dK and dV wait for all of the task's rows, so that they are added to once.
#pragma once

#include "cpu/kernel/gradient_sums.h"
#include "cpu/kernel/scoring.h"
#include "cpu/kernel/scratch.h"

namespace trunkline::cpu::TL_ISA {

template <class Math>
class BackwardLoop {
 public:
  BackwardLoop(const BackwardProblem& problem, Scratch& scratch)
      : problem_(problem),
        scored_(problem.shape.qk_dim, scratch),
        weighed_(problem.shape.v_dim, scratch),
        k_values_(scratch.take<Floats>(scored_.bands * Products::kKeyStride)),
        d_q_(scratch.take<Floats>(scored_.bands * Products::kSumStride)),
        slopes_(scratch.take<Floats>(kTileTokens * kPanelVectors)) {}

  void run(const BackwardTask& task) {
    task_ = &task;
    row_vectors_ = ceil_div(task.rows.size(), kLanes);
    if (row_vectors_ == 0) return;
    start_rows();
    const Sight sight = sight_of({0, task.rows.size()});
    int32_t tile = 0;
    for (const Range part : {sight.sinks, sight.main}) {
      if (part.empty()) continue;
      for (tile = greater(tile, part.begin / kTileTokens); tile * kTileTokens < part.end; ++tile) {
        take_tile(tile, sight);
      }
    }
    for (int row = 0; row < task.rows.size(); ++row) {
      fetch_ahead_of<true>(row, problem_.d_q, scored_.dim);
      write_gradient<Math>(d_q_ + 2 * row, Products::kSumStride, problem_.scale(), scored_.dim,
                           row_of(problem_.d_q, row));
    }
  }

 private:
  using T = typename Math::Element;
  using Products = GradientProducts<std::conditional_t<Math::kPack == 1, Widened<float>, Math>>;

  static constexpr int kPack = Math::kPack;
  static constexpr int kRowVectors = kBackwardRows / kLanes;
  /// Stands for the rows and keys that only pad, and for keys that no row sees, which may be NaN.
  static constexpr T kZeros[kMaxSeparateDim] = {};

  /// Q with K, which give S and take dS; or dO with V, which give dP and take P.
  struct Pair {
    int dim;
    int bands;
    int vectors;        ///< of a row's operands
    Floats* panels;     ///< Q^T or dO^T: [panel][step][vector of rows]
    Floats* rows;       ///< Q or dO as values
    Floats* converted;  ///< K or V: [token][vector of dims]
    Floats* dots;       ///< a panel's S^T or dP^T
    float* weights;     ///< dS^T or P^T: [token][operand of rows]
    const void* keys[kTileTokens];

    Pair(int head_dim, Scratch& scratch)
        : dim(head_dim),
          bands(count_bands(dim)),
          vectors(bands * kKeyVectors<Math>),
          panels(scratch.take<Floats>(kBackwardRows * vectors)),
          rows(scratch.take<Floats>(bands * Products::kRowStride)),
          converted(scratch.take<Floats>(kTileTokens * vectors)),
          dots(scratch.take<Floats>(kTileTokens * kPanelVectors)),
          weights(scratch.take<float>(kTileTokens * Products::kOperandsOfToken)) {}

    Floats* panel(int first_vector) const { return panels + first_vector * vectors * kLanes; }
    float* weights_at(int token, int vector) const {
      return weights + token * Products::kOperandsOfToken + vector * kLanes / kPack;
    }
  };

  /// What some of the rows see.
  struct Sight {
    Range sinks;
    Range main;
    Range of_all;

    int32_t end_within(Range tile) const {
      const Range last =
          main.intersect(tile).empty() ? sinks.intersect(tile) : main.intersect(tile);
      return last.empty() ? tile.begin : last.end;
    }
  };

  /// A lone key weighs 1 whatever its score. Its dP and dO.O cancel, so both are left out, and no
  /// rounding error stands where a gradient is exactly 0.
  enum class Weighing : std::uint8_t { none, lone, several };

  struct RowVector {
    Floats lse_log2;
    Floats delta;
    Ints sinks_end;
    LaneMask mask;
    LaneScoring scoring;
  };

  int32_t number_of(int row) const {
    return static_cast<int32_t>(problem_.scoring.group.quotient(task_->rows.begin + row));
  }
  int32_t position_of(int row) const { return task_->sequence.first_position() + number_of(row); }
  int32_t token_of(int row) const { return task_->sequence.queries.begin + number_of(row); }
  int32_t q_head_of(int row) const {
    const Divisor& group = problem_.scoring.group;
    return static_cast<int32_t>(task_->kv_head * group.value() +
                                group.remainder(task_->rows.begin + row));
  }
  T* row_of(const TokenArray& array, int row) const {
    return array.at<T>(token_of(row), q_head_of(row));
  }

  template <bool kToWrite>
  TL_INLINE void fetch_ahead_of(int row, const TokenArray& array, int dim) const {
    fetch_row<kToWrite>(array, token_of(row + kRowsAhead), q_head_of(row + kRowsAhead), dim,
                        sizeof(T));
  }

  Range visible(int row, Part part) const {
    return problem_.mask.visible(position_of(row), task_->sequence.keys.size(), part);
  }

  Sight sight_of(Range rows) const {
    const Range first = visible(rows.begin, Part::main);
    const Range last = visible(rows.end - 1, Part::main);
    return {visible(rows.end - 1, Part::sinks), {first.begin, last.end}, first.intersect(last)};
  }

  void start_rows() {
    const int count = row_vectors_ * kLanes;
    const T* q[kBackwardRows];
    const T* d_out[kBackwardRows];
    const T* d_out_for_d_p[kBackwardRows];
    for (int row = 0; row < count; ++row) {
      fetch_ahead_of<false>(row, problem_.q, scored_.dim);
      fetch_ahead_of<false>(row, problem_.out, weighed_.dim);
      fetch_ahead_of<false>(row, problem_.d_out, weighed_.dim);
      const Weighing weighing = describe_row(row);
      q[row] = weighing == Weighing::none ? kZeros : row_of(problem_.q, row);
      d_out[row] = weighing == Weighing::none ? kZeros : row_of(problem_.d_out, row);
      d_out_for_d_p[row] = weighing == Weighing::several ? d_out[row] : kZeros;
    }
    lay_out_rows(scored_, q, q);
    lay_out_rows(weighed_, d_out, d_out_for_d_p);
    for (int band = 0; band < scored_.bands; ++band) {
      std::memset(d_q_ + band * Products::kSumStride, 0, 2 * count * sizeof(Floats));
    }
  }

  Weighing describe_row(int row) {
    RowVector& vector = vectors_[row / kLanes];
    const int lane = row % kLanes;
    const bool is_real = row < task_->rows.size();
    const Range main = is_real ? visible(row, Part::main) : Range{};
    const Range sinks = is_real ? visible(row, Part::sinks) : Range{};
    const int32_t keys = main.size() + sinks.size();
    const bool sees = keys > 0;
    const bool is_lone = keys == 1 && problem_.ending.sink_logits == nullptr;
    const RowTerms terms = is_real ? find_terms(row, is_lone) : RowTerms{};
    vector.lse_log2[lane] = sees ? terms.lse_log2 : kInfinity;
    vector.delta[lane] = sees ? terms.delta : 0;
    vector.sinks_end[lane] = sinks.end;
    vector.mask.set(lane, main);
    if (!problem_.scoring.is_plain) {
      const Query query{token_of(row), task_->request, number_of(row), position_of(row)};
      vector.scoring.set(lane, problem_.scoring, is_real ? &query : nullptr, q_head_of(row));
    }
    return is_lone ? Weighing::lone : sees ? Weighing::several : Weighing::none;
  }

  RowTerms find_terms(int row, bool is_lone) const {
    const T* out = row_of(problem_.out, row);
    const T* d_out = row_of(problem_.d_out, row);
    Floats dot = {};
    for_each_band(weighed_.dim, [&](int64_t band, auto dims) TL_LAMBDA {
      Floats a[2];
      Floats b[2];
      Widened<T>::load_key(out + band * kBandDims, dims, a);
      Widened<T>::load_key(d_out + band * kBandDims, dims, b);
      dot += a[0] * b[0] + a[1] * b[1];
    });
    const int64_t token = token_of(row);
    const RowTerms terms =
        problem_.terms(token, q_head_of(row), is_lone ? 0 : sum_across<kLanes>(dot)[0]);
    if (task_->terms) task_->terms[token * problem_.shape.q_heads + q_head_of(row)] = terms;
    return terms;
  }

  TL_NOINLINE void lay_out_rows(const Pair& pair, const T* const* as_values,
                                const T* const* rows) const {
    take_values<Math, Products::kRowStride>(as_values, row_vectors_ * kLanes, pair.dim, pair.rows);
    for_each_block<kPanelVectors>(row_vectors_, [&](int first, int vectors) {
      for (int i = 0; i < vectors; ++i) {
        // The buffer for keys is free until the first tile.
        for (int lane = 0; lane < kLanes; ++lane) {
          convert_key<Math>(rows[(first + i) * kLanes + lane], pair.dim,
                            pair.converted + lane * pair.vectors);
        }
        place_in_panel(pair.converted, pair.vectors, pair.panel(first) + i, vectors);
      }
    });
  }

  void take_tile(int32_t index, const Sight& sight) {
    const Range tile{index * kTileTokens, (index + 1) * kTileTokens};
    const auto tokens_for = [&](const Sight& some) {
      return round_up(some.end_within(tile) - tile.begin, kPanelUnroll * kPack);
    };
    const int tile_tokens = tokens_for(sight);
    take_keys(tile.begin, tile_tokens, sight);

    // Along the diagonal, a panel stops where its last row does.
    int first_rows[kTileTokens];
    int reached = 0;
    int end_row = 0;
    for_each_block<kPanelVectors>(row_vectors_, [&]<int kVectors>(int first, Constant<kVectors>) {
      const Range rows{first * kLanes, lesser((first + kVectors) * kLanes, task_->rows.size())};
      const Sight own = sight_of(rows);
      const int tokens = tokens_for(own);
      clear_weights(first, kVectors, {tokens, tile_tokens});
      if (tokens == 0) return;
      for (; reached < tokens; ++reached) first_rows[reached] = rows.begin;
      end_row = (first + kVectors) * kLanes;

      for (const Pair* pair : {&scored_, &weighed_}) {
        Products::template dots<kVectors>(pair->keys, tokens, pair->panel(first),
                                          count_steps<Math>(pair->dim), pair->dots);
      }
      const Range keys{tile.begin, tile.begin + tokens};
      for (int i = 0; i < kVectors; ++i) differentiate(first, i, keys, own.of_all.covers(keys));
      Products::add_to_rows(d_q_ + 2 * rows.begin, rows.size(), scored_.dots, tokens, k_values_,
                            scored_.bands);
    });

    const KeySums sums(problem_.shape, task_->sums);
    task_->order.wait(task_->order.context, index);
    Products::add_to_keys(sums.d_k(index), reached, scored_.weights, first_rows, end_row,
                          scored_.rows, scored_.bands);
    Products::add_to_keys(sums.d_v(index), reached, weighed_.weights, first_rows, end_row,
                          weighed_.rows, weighed_.bands);
    task_->order.finish(task_->order.context, index);
  }

  TL_NOINLINE void take_keys(int32_t first, int tokens, const Sight& sight) {
    const T* k[kTileTokens];
    const int multiplied = lesser(round_up(tokens, kPanelAccumulators), kTileTokens);
    for (int i = 0; i < multiplied; ++i) {
      const bool is_seen = sight.main.contains(first + i) || sight.sinks.contains(first + i);
      const auto take = [&](Pair& pair, const TokenArray& array) TL_LAMBDA {
        const int32_t token = task_->sequence.keys.begin + first + i;
        fetch_row<false>(array, token + kRowsAhead, task_->kv_head, pair.dim, sizeof(T));
        const T* row = is_seen ? array.at<const T>(token, task_->kv_head) : kZeros;
        pair.keys[i] = take_key<Math>(row, pair.dim, pair.converted + i * pair.vectors);
        return row;
      };
      k[i] = take(scored_, problem_.k);
      take(weighed_, problem_.v);
    }
    take_values<Math, Products::kKeyStride>(k, tokens, scored_.dim, k_values_);
  }

  void clear_weights(int first, int vectors, Range tokens) const {
    for (int token = tokens.begin; token < tokens.end; ++token) {
      for (const Pair* pair : {&scored_, &weighed_}) {
        for (int i = 0; i < vectors; ++i) {
          Math::store_neighbours(pair->weights_at(token, first + i), Floats{});
        }
      }
    }
  }

  /// From S and dP to P and dS, for vector i of the panel from `first`.
  TL_NOINLINE void differentiate(int first, int i, Range keys, bool sees_all) {
    const Scoring& scoring = problem_.scoring;
    const RowVector& rows = vectors_[first + i];
    const ScoreRun run{scored_.dots + i, keys.size(), kPanelVectors, Ints{} + keys.begin, 1};
    if (!scoring.is_plain) {
      rows.scoring.scale_and_cap(run, scoring);
      for (int at = 0; at < keys.size() * kPanelVectors; at += kPanelVectors) {
        const Floats capped = run.first[at];
        slopes_[at] = scoring.is_capped ? 1.0F - capped * capped : splat(1);
      }
      rows.scoring.add_bias(run, scoring);
    }
    if (!sees_all) {
      run.update([&](Floats scores, Ints positions) TL_LAMBDA {
        const Ints is_seen = rows.mask.contains(positions) | (positions < rows.sinks_end);
        return is_seen != 0 ? scores : splat(-kInfinity);
      });
    }
    scoring.is_plain ? weigh<true>(first, i, keys) : weigh<false>(first, i, keys);
  }

  /// Leaves dS in place of S too, as operands for dQ.
  template <bool kIsPlain>
  TL_INLINE void weigh(int first, int i, Range keys) {
    const RowVector& rows = vectors_[first + i];
    const Floats lse = rows.lse_log2;
    const Floats delta = rows.delta;
    const float unit = problem_.scoring.unit.log2;
    const Dropper& dropper = problem_.scoring.dropper;
    [[maybe_unused]] KeptRun kept(rows.scoring, dropper);
    Floats* s = scored_.dots + i;
    const Floats* d_p = weighed_.dots + i;
    float* all_p = weighed_.weights_at(0, first + i);
    float* all_d_s = scored_.weights_at(0, first + i);
    for (int step = 0; step < keys.size() / kPack; ++step) {
      Floats d_s[kPack];
      TL_UNROLL for (int j = 0; j < kPack; ++j) {
        const int token = step * kPack + j;
        const int at = token * kPanelVectors;
        // Rounding can lift a huge score above its row's LSE.
        const Floats exponent = s[at] * unit - lse;
        Floats p = exp2(exponent > 0.0F ? Floats{} : exponent, 1);
        if constexpr (kIsPlain) {
          d_s[j] = p * (d_p[at] - delta);
        } else {
          const Ints is_kept = dropper.is_on ? kept.at(keys.begin + token) : ~Ints{};
          d_s[j] = p * (where(is_kept, d_p[at] * dropper.gain) - delta) * slopes_[at];
          p = where(is_kept, p);
        }
        Math::store_neighbours(all_p + token * Products::kOperandsOfToken, p);
        Math::store_neighbours(all_d_s + token * Products::kOperandsOfToken, d_s[j]);
      }
      s[step * kPanelVectors] = Math::pack(d_s);
    }
  }

  const BackwardProblem& problem_;
  const BackwardTask* task_ = nullptr;
  int row_vectors_ = 0;
  Pair scored_;
  Pair weighed_;
  Floats* k_values_;
  Floats* d_q_;
  Floats* slopes_;  ///< of the cap, for one vector of rows
  RowVector vectors_[kRowVectors];
};

}  // namespace trunkline::cpu::TL_ISA
