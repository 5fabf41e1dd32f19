// A rotary embedding by its definition.
#pragma once

#include <vector>

#include "support/array.h"
#include "trunkline/trunkline.h"

namespace trunkline::test {

/// Its entries have 8 bits. Their products with 16-bit values are then exact in float32, so every
/// back end must give the same bits, with fused multiply-adds or without.
struct RotaryTables {
  RotaryTables() = default;
  RotaryTables(int max_positions, int rotary_dim, bool is_interleaved, DType dtype = DType::float32,
               Layout layout = Layout::token_major);

  Rotary on(Device device) const;

  /// Turns the columns from `first_column` on. Without tables, it changes nothing.
  std::vector<float> turned(std::vector<float> vector, int position, int first_column = 0) const;

  Array cos, sin;
  bool interleaved = false;
  Array positions;  ///< may be absent
};

}  // namespace trunkline::test
