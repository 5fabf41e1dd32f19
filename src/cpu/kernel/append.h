// Writes new tokens into a cache, and turns vectors by a rotary embedding.
#pragma once

#include "core/append.h"
#include "cpu/kernel/convert.h"

namespace trunkline::cpu::TL_ISA {

inline void turn(float* vector, const Rotation& rotation, int64_t position) {
  float cos[kMaxRotaryDim / 2];
  float sin[kMaxRotaryDim / 2];
  const int pairs = rotation.pairs;
  const auto load_row = [&](const TokenArray& table, float* to) {
    const int64_t offset = table.offset(position, 0) * size_of(rotation.dtype);
    to_floats(static_cast<const std::byte*>(table.data) + offset, rotation.dtype, to, pairs);
  };
  load_row(rotation.cos, cos);
  load_row(rotation.sin, sin);
  if (rotation.is_interleaved) {
    for (int i = 0; i < pairs; ++i)
      Rotation::turn(vector[2 * i], vector[2 * i + 1], cos[i], sin[i]);
  } else {
    for (int i = 0; i < pairs; ++i) Rotation::turn(vector[i], vector[pairs + i], cos[i], sin[i]);
  }
}

inline void copy_vector(const VectorCopy& copy, const Rotation& rotation) {
  const int64_t from_bytes = size_of(copy.from_dtype);
  const int64_t to_bytes = size_of(copy.to_dtype);
  const auto* from = static_cast<const std::byte*>(copy.from);
  auto* to = static_cast<std::byte*>(copy.to);
  const int converted = copy.keeps_bits() ? 2 * copy.pairs : copy.dim;
  for (int first = 0; first < converted; first += kMaxRotaryDim) {
    const int count = lesser(converted - first, kMaxRotaryDim);
    float vector[kMaxRotaryDim];
    to_floats(from + first * from_bytes, copy.from_dtype, vector, count);
    if (first == 0 && copy.pairs > 0) turn(vector, rotation, copy.position);
    for (int i = 0; copy.scale != 1 && i < count; ++i) vector[i] /= copy.scale;
    from_floats(vector, to + first * to_bytes, copy.to_dtype, count);
  }
  std::memmove(to + converted * to_bytes, from + converted * from_bytes,
               (copy.dim - converted) * to_bytes);
}

inline void append_head(const AppendProblem& problem, int64_t head) {
  for (int64_t row = 0; row < problem.rows; ++row) {
    problem.for_each_copy(row, head,
                          [&](const VectorCopy& copy) { copy_vector(copy, problem.rotation); });
  }
}

}  // namespace trunkline::cpu::TL_ISA
