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
    const RowArray d_q(problem_.d_q, problem_.shape.q_dtype, scored_.dim);
    for (int row = 0; row < task.rows.size(); ++row) {
      write_gradient<Math>(d_q_ + 2 * row, Products::kSumStride, problem_.scale(), scored_.dim,
                           reach<true>(d_q, places_[row]));
    }
  }

 private:
  using T = typename Math::Element;
  using Products = GradientProducts<std::conditional_t<Math::kPack == 1, Widened<float>, Math>>;

  static constexpr int kPack = Math::kPack;
  static constexpr int kRowVectors = kBackwardRows / kLanes;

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

  struct RowVector {
    Floats lse_log2;
    Floats delta;
    Ints sinks_end;
    LaneMask mask;
    LaneScoring scoring;

    TL_INLINE void set(int lane, RowTerms terms, Range main, Range sinks) {
      lse_log2[lane] = terms.lse_log2;
      delta[lane] = terms.delta;
      sinks_end[lane] = sinks.end;
      mask.set(lane, main);
    }
  };

  /// Of a row in q and the arrays like it.
  struct Place {
    int32_t token;
    int32_t q_head;
  };

  /// Returns a row, and fetches the one that is the task's lead ahead of it.
  template <bool kToWrite = false>
  TL_INLINE T* reach(const RowArray& array, Place place) const {
    array.fetch<kToWrite>(place.token + task_->lead.queries,
                          place.q_head + task_->lead.kv_heads * group());
    return array.at<T>(place.token, place.q_head);
  }

  int32_t group() const { return static_cast<int32_t>(problem_.scoring.group.value()); }

  int32_t number_of(int row) const {
    return static_cast<int32_t>(problem_.scoring.group.quotient(task_->rows.begin + row));
  }

  Range visible(int row, Part part) const {
    const Sequence& sequence = task_->sequence;
    return problem_.mask.visible(sequence.first_position() + number_of(row), sequence.keys.size(),
                                 part);
  }

  Sight sight_of(Range rows) const {
    const Range first = visible(rows.begin, Part::main);
    const Range last = visible(rows.end - 1, Part::main);
    return {visible(rows.end - 1, Part::sinks), {first.begin, last.end}, first.intersect(last)};
  }

  TL_NOINLINE void start_rows() {
    const DType dtype = problem_.shape.q_dtype;
    const RowArray all_q(problem_.q, dtype, scored_.dim);
    const RowArray all_out(problem_.out, dtype, weighed_.dim);
    const RowArray all_d_out(problem_.d_out, dtype, weighed_.dim);
    const T* q[kBackwardRows];
    const T* d_out[kBackwardRows];
    const T* d_out_for_d_p[kBackwardRows];
    const int count = row_vectors_ * kLanes;
    for (int row = task_->rows.size(); row < count; ++row) {
      q[row] = d_out[row] = d_out_for_d_p[row] = kZeros<T>;
      RowVector& vector = vectors_[row_vectors_ - 1];
      vector.set(row % kLanes, {}, {}, {});
      if (!problem_.scoring.is_plain)
        vector.scoring.set(row % kLanes, problem_.scoring, nullptr, 0);
    }

    for (int row = 0; row < task_->rows.size();) {
      const int32_t number = number_of(row);
      const Query query{task_->sequence.queries.begin + number, task_->request, number,
                        task_->sequence.first_position() + number};
      const Range main = visible(row, Part::main);
      const Range sinks = visible(row, Part::sinks);
      const int32_t keys = main.size() + sinks.size();
      // A lone key weighs 1 whatever its score. Its dP and dO.O cancel, so both are left out, and
      // no rounding error stands where a gradient is exactly 0.
      const bool is_lone = keys == 1 && problem_.ending.sink_logits == nullptr;
      for (int member = task_->rows.begin + row - number * group();
           member < group() && row < task_->rows.size(); ++member, ++row) {
        const Place place = places_[row] = {query.token, task_->kv_head * group() + member};
        const T* own_q = reach(all_q, place);
        const T* own_d_out = reach(all_d_out, place);
        const RowTerms terms =
            find_terms(place, is_lone ? 0 : dot(reach(all_out, place), own_d_out));
        q[row] = keys > 0 ? own_q : kZeros<T>;
        d_out[row] = keys > 0 ? own_d_out : kZeros<T>;
        d_out_for_d_p[row] = is_lone ? kZeros<T> : d_out[row];
        RowVector& vector = vectors_[row / kLanes];
        vector.set(row % kLanes, keys > 0 ? terms : RowTerms{}, main, sinks);
        if (!problem_.scoring.is_plain)
          vector.scoring.set(row % kLanes, problem_.scoring, &query, place.q_head);
      }
    }
    lay_out_rows(scored_, q, q);
    lay_out_rows(weighed_, d_out, d_out_for_d_p);
    for (int band = 0; band < scored_.bands; ++band) {
      zero(d_q_ + band * Products::kSumStride, 2 * task_->rows.size());
    }
  }

  TL_INLINE float dot(const T* out, const T* d_out) const {
    Floats sum = {};
    for_each_band(weighed_.dim, [&](int64_t band, auto dims) TL_LAMBDA {
      Floats a[2];
      Floats b[2];
      Widened<T>::load_key(out + band * kBandDims, dims, a);
      Widened<T>::load_key(d_out + band * kBandDims, dims, b);
      sum += a[0] * b[0] + a[1] * b[1];
    });
    return sum_across<kLanes>(sum)[0];
  }

  TL_INLINE RowTerms find_terms(Place place, float dot) const {
    const RowTerms terms = problem_.terms(place.token, place.q_head, dot);
    if (task_->terms)
      task_->terms[int64_t{place.token} * problem_.shape.q_heads + place.q_head] = terms;
    return terms;
  }

  TL_NOINLINE void lay_out_rows(const Pair& pair, const T* const* as_values,
                                const T* const* rows) const {
    take_values<Math, Products::kRowStride>(as_values, row_vectors_ * kLanes, pair.dim, pair.rows);
    for_each_block<kPanelVectors>(row_vectors_, [&](int first, int vectors) {
      for (int i = 0; i < vectors; ++i) {
        place_in_panel<Math>(rows + (first + i) * kLanes, pair.dim, pair.panel(first) + i, vectors);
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
    const T* rows[kTileTokens];
    const Lead lead = task_->lead;
    const auto take = [&](Pair& pair, const TokenArray& from) TL_LAMBDA {
      const RowArray array(from, problem_.shape.q_dtype, pair.dim);
      for (int i = 0; i < tokens; ++i) {
        const int32_t token = task_->sequence.keys.begin + first + i;
        // A key that no row sees may be NaN.
        const bool is_seen = sight.main.contains(first + i) || sight.sinks.contains(first + i);
        if (is_seen) array.fetch(token + lead.keys, task_->kv_head + lead.kv_heads);
        rows[i] = is_seen ? array.at<const T>(token, task_->kv_head) : kZeros<T>;
        pair.keys[i] = take_key<Math>(rows[i], pair.dim, pair.converted + i * pair.vectors);
      }
      pad_keys(pair.keys, tokens);
    };
    take(weighed_, problem_.v);
    take(scored_, problem_.k);
    take_values<Math, Products::kKeyStride>(rows, tokens, scored_.dim, k_values_);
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
  Place places_[kBackwardRows];
};

}  // namespace trunkline::cpu::TL_ISA
