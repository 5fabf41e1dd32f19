// An attention call after its arguments have been checked.
#pragma once

#include "core/score.h"

namespace trunkline {

constexpr int kDimMultiple = 8;
constexpr int kMaxHeads = 1 << 16;
constexpr int kMaxQkDim = 576;
constexpr int kMaxVDim = 512;
// A GPU takes more than this only for a latent, with a rotary part of up to that.
constexpr int kMaxSeparateDim = 256;
constexpr int kMaxRopeDim = 64;

/// What all layers and steps of a model have in common.
struct Shape {
  int32_t q_heads = 0;
  int32_t kv_heads = 0;
  int32_t qk_dim = 0;
  int32_t v_dim = 0;
  int32_t pages = 0;
  int32_t page_size = 0;
  DType q_dtype = DType::float32;
  DType kv_dtype = DType::float32;
  bool latent = false;  ///< V is also the first `v_dim` of the `qk_dim` columns of the keys
  /// Above 1 where query heads are not packed. Each of the caches' heads then stands for this many
  /// of the `kv_heads`.
  int32_t repeats = 1;

  TL_INLINE int32_t cache_heads() const { return kv_heads / repeats; }

  /// Of an output that is not float32, and of a GPU's operands unless those are FP8.
  TL_INLINE DType out_dtype() const {
    return q_dtype == DType::float8_e4m3 ? DType::bfloat16 : q_dtype;
  }

  /// The columns of the keys that V does not hold.
  TL_INLINE int32_t k_dim() const { return latent ? qk_dim - v_dim : qk_dim; }

  /// Query heads per KV head.
  TL_INLINE int32_t group() const { return q_heads / kv_heads; }

  /// Of K and V, for one token and one KV head.
  TL_INLINE int32_t kv_bytes() const { return (k_dim() + v_dim) * size_of(kv_dtype); }

  friend bool operator==(const Shape&, const Shape&) = default;
};

struct Result {
  TokenArray out;
  DType dtype = DType::float32;
  TokenArray lse;  ///< its data is null when the caller does not want it
};

/// One layer's call. A score is q.k, over `shape.k_dim()` columns, plus qv.v for a latent.
struct Problem {
  Shape shape;
  int32_t tokens = 0;  ///< of q and the result, padding included
  TokenArray q;
  TokenArray qv;
  PagedArray k;
  PagedArray v;
  Result result;
  Scoring scoring;
  Ending ending;
};

struct MergeProblem {
  PagedArray outs;  ///< a part where the page would be
  PagedArray lses;
  DType outs_dtype = DType::float32;
  Result result;
  int64_t parts = 0;
  int64_t tokens = 0;
  int64_t heads = 0;
  int32_t dim = 0;
};

}  // namespace trunkline
