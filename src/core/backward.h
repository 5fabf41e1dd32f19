// A backward pass after its arguments have been checked.
//
// With P the weights, and delta = dO.O - dLSE for each query:
//
//   dV = P^T dO      dS = P (dO V^T - delta)      dQ = dS K      dK = dS^T Q
//
// P is computed again from the LSE, a tile at a time, so no memory is quadratic in the length.
#pragma once

#include "core/mask.h"
#include "core/problem.h"

namespace trunkline {

/// Where one request's real tokens lie in q and in K, with [batch, seq] counted as one axis. Those
/// of later requests lie further on.
struct Sequence {
  Range queries;
  Range keys;

  /// Of the first query.
  TL_INLINE int32_t first_position() const { return keys.size() - queries.size(); }
};

/// What the gradients need to know of a query's whole row of weights.
struct RowTerms {
  float lse_log2 = kInfinity;  ///< so that an empty row's weights are 0
  float delta = 0;

  /// `dot` is dO.O. The gradients that reach an empty row mean nothing, and may be NaN.
  TL_INLINE static RowTerms of(float lse, float dot, float d_lse) {
    return lse == -kInfinity ? RowTerms{} : RowTerms{lse * ScoreUnit{}.log2, dot - d_lse};
  }

  /// The row's part in the gradient of its sink logit, which is a key whose value is zero.
  TL_INLINE float for_sink(float logit) const {
    return -__builtin_exp2f(logit * ScoreUnit{}.log2 - lse_log2) * delta;
  }
};

struct BackwardProblem {
  /// The tokens of q, or those of K and V.
  struct Tokens {
    int32_t count = 0;
    int32_t in_a_row = 0;  ///< seq, for [batch, seq]; if they are packed, all
  };

  Shape shape;
  Mask mask;
  Scoring scoring;
  Ending ending;  ///< for its sink logits
  Tokens q_tokens;
  Tokens k_tokens;
  TokenArray q;
  TokenArray k;
  TokenArray v;
  TokenArray out;
  TokenArray lse;
  TokenArray d_out;
  TokenArray d_lse;  ///< its data may be null
  TokenArray d_q;
  TokenArray d_k;
  TokenArray d_v;
  TokenArray d_sink_logits;  ///< likewise. A head stands where the token would.
  bool deterministic = false;

  /// The part of a score's slope that all scores share. dS leaves it for dQ and dK to take once.
  TL_INLINE float scale() const { return scoring.unit.natural * scoring.prescale; }

  TL_INLINE RowTerms terms(int64_t token, int64_t head, float dot) const {
    return RowTerms::of(*lse.at<const float>(token, head), dot,
                        d_lse.data == nullptr ? 0.0F : *d_lse.at<const float>(token, head));
  }
};

}  // namespace trunkline
