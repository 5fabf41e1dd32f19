// What happens to a dot product on its way to the softmax, and to a state on its way to the output.
#pragma once

#include "core/arrays.h"
#include "core/dropout.h"
#include "core/state.h"

namespace trunkline {

/// A query token, as far as its scores depend on it.
struct Query {
  static constexpr int32_t kPadding = -1;

  int32_t token;  ///< its index in q and in the output
  int32_t request = 0;
  int32_t number = kPadding;  ///< among its request's queries
  int32_t position = 0;

  TL_INLINE bool is_padding() const { return number == kPadding; }

  friend bool operator==(const Query&, const Query&) = default;
};

/// Below this, `tanh_near_zero` holds. Above it, `tanh_far_from_zero` loses no bits.
constexpr float kTanhSplit = 0.625F;
constexpr float kTanhUnit = 2 * 1.4426950408889634F;

/// For a float or a vector. Scores are seldom near the cap, so this is mostly all that is needed.
template <class Real>
TL_INLINE Real tanh_near_zero(Real x) {
  const Real square = x * x;
  const Real high = (square * -5.7310523e-3F + 2.0664603e-2F) * square - 5.3748407e-2F;
  const Real tail = (high * square + 1.3331561e-1F) * square - 3.3333287e-1F;
  return tail * square * x + x;
}

/// `decayed` is 2^(-|x| kTanhUnit), and `inverse` is 1 / (1 + decayed).
template <class Real>
TL_INLINE Real tanh_far_from_zero(Real x, Real decayed, Real inverse) {
  return (x < 0.0F ? decayed - 1.0F : 1.0F - decayed) * inverse;
}

/// A score, counted in `unit`, is the dot product times `factor`, through tanh if `is_capped`,
/// less `slope` times the distance, through the tree. Kernels skip all that if it `is_plain`.
struct Scoring {
  ScoreUnit unit;
  bool is_plain = true;
  bool is_capped = false;
  /// 1, unless there is a cap, or the scale is too small or negative to be a `unit`, which must
  /// keep the scores' order.
  float prescale = 1;
  float inverse_unit = 1;
  Divisor group;  ///< query heads for each head of the scales
  Factors q_scale;
  Factors k_scale;
  Factors slopes{.constant = 0};
  TokenArray tree;
  int32_t tree_width = 0;  ///< 0: no tree
  Dropper dropper;         ///< comes after the softmax. Its gain is part of `Ending::v_scale`.

  TL_INLINE bool has_scales() const { return q_scale.varies() || k_scale.varies(); }
  TL_INLINE bool has_factor() const { return has_scales() || prescale != 1; }

  TL_INLINE float factor(const Query& query, int32_t q_head) const {
    const auto head = static_cast<int32_t>(group.quotient(q_head));
    return prescale * q_scale.at(query.request, head) * k_scale.at(query.request, head);
  }

  TL_INLINE float slope(const Query& query, int32_t q_head) const {
    return slopes.at(query.request, q_head) * inverse_unit;
  }

  /// The position of the first key that the tree may hide.
  TL_INLINE int32_t tree_root(const Query& query) const {
    return tree_width == 0 || query.is_padding() ? INT32_MAX : query.position - query.number;
  }

  /// For the key `node` places after the root. On a GPU only the kernel can tell a narrow mask.
  TL_INLINE float through_tree(float score, int32_t token, int32_t node) const {
    if (node >= tree_width) return kNan;
    return tree.at<const std::uint8_t>(token, 0)[node] != 0 ? score : -kInfinity;
  }
};

/// A row's last state, ready to be written.
struct Finished {
  Softmax softmax;
  ScoreUnit unit;
  float factor;  ///< turns the vector into the output; if 0, the vector may hold anything

  TL_INLINE static Finished plain(Softmax softmax, ScoreUnit unit) {
    return {softmax, unit, softmax.normalizer()};
  }

  TL_INLINE float lse() const { return softmax.lse(unit); }
};

/// What joins a row only once, however many states it has.
struct Ending {
  Factors v_scale;
  const void* sink_logits = nullptr;
  int64_t sink_stride = 0;
  DType sink_dtype = DType::float32;

  TL_INLINE bool is_plain() const {
    return sink_logits == nullptr && !v_scale.varies() && v_scale.constant == 1;
  }

  TL_INLINE Finished finish(Softmax softmax, const Scoring& scoring, const Query& query,
                            int32_t q_head) const {
    if (is_plain() || query.is_padding()) return Finished::plain(softmax, scoring.unit);
    Finished finished = Finished::plain(softmax, scoring.unit);
    if (sink_logits != nullptr) {
      // In natural units, since the sink over a small unit could overflow.
      Softmax total{softmax.max * scoring.unit.natural, softmax.sum};
      const Blend blend = total.add({sink_logit(q_head), 1}, {});
      finished = {total, {}, blend(total.normalizer(), 0.0F)};
    }
    if (finished.factor == 0) return finished;
    finished.factor *=
        v_scale.at(query.request, static_cast<int32_t>(scoring.group.quotient(q_head)));
    return finished;
  }

  TL_INLINE float sink_logit(int32_t q_head) const {
    return with_element(sink_dtype, [&](auto element) {
      return to_float(static_cast<const decltype(element)*>(sink_logits)[q_head * sink_stride]);
    });
  }
};

}  // namespace trunkline
