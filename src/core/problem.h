// An attention call after its arguments have been checked.
#pragma once

#include "core/state.h"
#include "trunkline/view.h"

namespace trunkline {

constexpr int kDimMultiple = 8;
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

  /// The columns of the keys that V does not hold.
  TL_INLINE int32_t k_dim() const { return latent ? qk_dim - v_dim : qk_dim; }

  /// Query heads per KV head.
  TL_INLINE int32_t group() const { return q_heads / kv_heads; }

  /// Of K and V, for one token and one KV head.
  TL_INLINE int32_t kv_bytes() const {
    return (k_dim() + v_dim) * (kv_dtype == DType::float32 ? 4 : 2);
  }

  friend bool operator==(const Shape&, const Shape&) = default;
};

/// [token, head, dim], with a contiguous last dimension and strides in elements.
struct TokenArray {
  void* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  template <class T>
  TL_INLINE T* at(int64_t token, int64_t head) const {
    return static_cast<T*>(data) + token * token_stride + head * head_stride;
  }
};

/// [page, token in page, head, dim], likewise.
struct PagedArray {
  void* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  template <class T>
  TL_INLINE T* at(int64_t page, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + page * page_stride + token * token_stride + head * head_stride;
  }
};

/// A vector or matrix of int32 or int64.
struct IndexArray {
  const void* data = nullptr;
  bool is_int64 = false;
  bool is_on_gpu = false;
  int64_t row_stride = 0;
  int64_t column_stride = 0;

  TL_INLINE int64_t at(int64_t row, int64_t column = 0) const {
    const int64_t offset = row * row_stride + column * column_stride;
    return is_int64 ? static_cast<const int64_t*>(data)[offset]
                    : static_cast<const int32_t*>(data)[offset];
  }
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
  /// A score is q.k times `prescale`. That is 1, and kernels skip it, unless the scale is too
  /// small or negative to be a `unit`, which must keep the scores' order.
  float prescale = 1;
  ScoreUnit unit;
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

struct AppendProblem {
  struct Side {
    TokenArray from;
    PagedArray to;
    int32_t dim = 0;
  };

  Side k;
  Side v;
  DType from_dtype = DType::float32;
  DType to_dtype = DType::float32;
  IndexArray slots;
  int64_t tokens = 0;
  int64_t heads = 0;
  int64_t pages = 0;
  int64_t page_size = 0;
};

}  // namespace trunkline
