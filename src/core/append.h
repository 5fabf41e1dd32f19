// Writing new tokens: into the caches, and turned by a rotary embedding on the way.
#pragma once

#include <cstddef>

#include "core/work.h"

namespace trunkline {

constexpr int kMaxRotaryDim = 512;

struct Rotation {
  TokenArray cos;  ///< a position where the token would be
  TokenArray sin;
  DType dtype = DType::float32;
  int32_t pairs = 0;  ///< 0: nothing is turned
  int32_t max_positions = 0;
  bool is_interleaved = false;
  IndexArray positions;  ///< [sequence, token in it]
  Divisor sequence_tokens;

  TL_INLINE int32_t first_of(int32_t pair) const { return is_interleaved ? 2 * pair : pair; }
  TL_INLINE int32_t second_of(int32_t pair) const {
    return is_interleaved ? 2 * pair + 1 : pair + pairs;
  }

  TL_INLINE int64_t position_of(const Query& query) const {
    if (!positions.is_given) return greater(query.position, 0);
    return positions.at(sequence_tokens.quotient(query.token),
                        sequence_tokens.remainder(query.token));
  }

  TL_INLINE bool has(int64_t position) const { return position >= 0 && position < max_positions; }

  TL_INLINE static void turn(float& x, float& y, float cos, float sin) {
    const float first = x * cos - y * sin;
    y = y * cos + x * sin;
    x = first;
  }
};

/// One vector on its way.
struct VectorCopy {
  const void* from;
  void* to;
  DType from_dtype;
  DType to_dtype;
  int32_t dim;
  float scale;       ///< what it is divided by
  int32_t pairs;     ///< to turn
  int64_t position;  ///< may lie outside the tables, which gives NaN

  TL_INLINE bool keeps_bits() const { return from_dtype == to_dtype && scale == 1; }
};

/// Tokens are numbered as in `slots`, or as a plan's rows. Heads are the caches', then q's.
struct AppendProblem {
  struct Side {
    TokenArray from;
    PagedArray to;
    int32_t dim = 0;
    Factors scale{};
  };

  struct Queries {
    TokenArray from;
    TokenArray to;
    DType dtype = DType::float32;
    int32_t dim = 0;
    int32_t heads = 0;
  };

  Side k{};
  Side v{};
  DType from_dtype = DType::float32;
  DType to_dtype = DType::float32;
  Queries q{};
  Rotation rotation{};
  IndexArray slots{};
  Work work{};  ///< if it has rows, they give the slots
  int64_t tokens = 0;
  int64_t rows = tokens;  ///< at most
  int64_t kv_heads = 0;
  int64_t pages = 0;
  int64_t page_size = 0;

  TL_INLINE int64_t heads() const { return kv_heads + q.heads; }

  /// A row without a slot is only turned, and one that is padding is skipped.
  TL_INLINE Row row(int64_t index) const {
    if (work.rows == nullptr) {
      Row row{{.token = static_cast<int32_t>(index), .number = 0}};
      if (slots.is_given && slots.at(index) < pages * page_size) row.slot = slots.at(index);
      return row;
    }
    const Tally& tally = *work.tally;
    return index < tally.rows && tally.tokens <= tokens ? work.rows[index] : Row{{.token = 0}};
  }

  /// Calls `visit` with each `VectorCopy` of one token and head.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
  template <class Visit>
  TL_INLINE void for_each_copy(int64_t index, int64_t head, Visit visit) const {
    const Row token = row(index);
    const bool is_q = head >= kv_heads;
    if (token.is_padding() || (is_q ? token.kind == Row::Kind::sinks : token.slot < 0)) return;
    const int64_t position = rotation.pairs > 0 ? rotation.position_of(token) : 0;
    const auto at = [](void* data, int64_t offset, DType dtype) {
      return static_cast<std::byte*>(data) + offset * size_of(dtype);
    };
    TL_ROLLED for (int i = 0; i < (is_q ? 1 : 2); ++i) {
      VectorCopy copy{};
      if (is_q) {
        copy = {at(q.from.data, q.from.offset(token.token, head - kv_heads), q.dtype),
                at(q.to.data, q.to.offset(token.token, head - kv_heads), q.dtype),
                q.dtype,
                q.dtype,
                q.dim,
                1,
                rotation.pairs,
                position};
      } else {
        const Side& side = i == 0 ? k : v;
        const int64_t place = side.to.offset(token.slot / page_size, token.slot % page_size, head);
        copy = {at(side.from.data, side.from.offset(token.token, head), from_dtype),
                at(side.to.data, place, to_dtype),
                from_dtype,
                to_dtype,
                side.dim,
                side.scale.at(token.request, static_cast<int32_t>(head)),
                i == 0 ? rotation.pairs : 0,
                position};
      }
      if (copy.dim > 0) visit(copy);
    }
  }
};

}  // namespace trunkline
