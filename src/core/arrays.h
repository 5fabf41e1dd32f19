// A caller's arrays, as kernels address them. Strides count elements.
#pragma once

#include "core/divisor.h"
#include "core/element.h"

namespace trunkline {

/// [token, head, dim], with a contiguous last dimension. The tokens may come in equal sequences.
struct TokenArray {
  void* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t sequence_gap = 0;  ///< what the stride between sequences adds to those of their tokens
  Divisor sequence_tokens{};

  TL_INLINE int64_t offset(int64_t token, int64_t head) const {
    const int64_t sequence = sequence_tokens.quotient(static_cast<uint32_t>(token));
    return sequence * sequence_gap + token * token_stride + head * head_stride;
  }

  template <class T>
  TL_INLINE T* at(int64_t token, int64_t head) const {
    return static_cast<T*>(data) + offset(token, head);
  }
};

/// [page, token in page, head, dim], likewise.
struct PagedArray {
  void* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  TL_INLINE int64_t offset(int64_t page, int64_t token, int64_t head) const {
    return page * page_stride + token * token_stride + head * head_stride;
  }

  template <class T>
  TL_INLINE T* at(int64_t page, int64_t token, int64_t head) const {
    return static_cast<T*>(data) + offset(page, token, head);
  }
};

/// A vector or matrix of int32 or int64.
struct IndexArray {
  const void* data = nullptr;
  bool is_given = false;  ///< `data` cannot tell, since an empty array may have none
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

/// A number for each request and head, or one for all.
struct Factors {
  float constant = 1;  ///< where there is no `data`
  int32_t requests = INT32_MAX;
  const float* data = nullptr;
  int64_t request_stride = 0;
  int64_t head_stride = 0;

  TL_INLINE bool varies() const { return data != nullptr; }

  /// A graph may have captured it for a smaller batch than the plan holds now.
  TL_INLINE float at(int32_t request, int32_t head) const {
    if (!varies()) return constant;
    return request < requests ? data[request * request_stride + head * head_stride] : kNan;
  }
};

}  // namespace trunkline
