#include "support/rotary.h"

#include <cmath>

#include "support/number.h"

namespace trunkline::test {

RotaryTables::RotaryTables(int max_positions, int rotary_dim, bool is_interleaved, DType dtype,
                           Layout layout)
    : cos(dtype, {max_positions, rotary_dim / 2}, layout),
      sin(dtype, {max_positions, rotary_dim / 2}, layout),
      interleaved(is_interleaved) {
  for (int position = 0; position < max_positions; ++position) {
    for (int pair = 0; pair < rotary_dim / 2; ++pair) {
      // Unlike a model's, every pair turns fast enough to tell one position from the next.
      const float angle =
          static_cast<float>(position + 1) * (0.7F + 0.013F * static_cast<float>(pair));
      cos.set({position, pair}, round_to(DType::bfloat16, std::cos(angle)));
      sin.set({position, pair}, round_to(DType::bfloat16, std::sin(angle)));
    }
  }
}

Rotary RotaryTables::on(Device device) const {
  Rotary rotary{cos.on(device), sin.on(device), interleaved};
  if (positions.exists()) rotary.positions = positions.on(device);
  return rotary;
}

std::vector<float> RotaryTables::turned(std::vector<float> vector, int position,
                                        int first_column) const {
  const std::int64_t pairs = cos.size(1);
  for (std::int64_t pair = 0; pair < pairs; ++pair) {
    float& x = vector.at(first_column + (interleaved ? 2 * pair : pair));
    float& y = vector.at(first_column + (interleaved ? 2 * pair + 1 : pair + pairs));
    const auto c = static_cast<float>(cos.get({position, pair}));
    const auto s = static_cast<float>(sin.get({position, pair}));
    const float turned_x = x * c - y * s;
    y = y * c + x * s;
    x = turned_x;
  }
  return vector;
}

}  // namespace trunkline::test
