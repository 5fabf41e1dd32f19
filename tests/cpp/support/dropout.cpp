#include "support/dropout.h"

#include <cmath>

namespace trunkline::test {
namespace {

std::uint32_t low(std::uint64_t bits) { return static_cast<std::uint32_t>(bits); }
std::uint32_t high(std::uint64_t bits) { return low(bits >> 32); }

}  // namespace

Counter philox(Counter counter, std::array<std::uint32_t, 2> key, int rounds) {
  for (; rounds > 0; --rounds) {
    const std::uint64_t first = counter[0] * std::uint64_t{0xD251'1F53};
    const std::uint64_t second = counter[2] * std::uint64_t{0xCD9E'8D57};
    counter = {high(second) ^ counter[1] ^ key[0], low(second), high(first) ^ counter[3] ^ key[1],
               low(first)};
    key = {key[0] + 0x9E37'79B9, key[1] + 0xBB67'AE85};
  }
  return counter;
}

// Eight neighbouring keys share a counter, and take 16 bits of its result each.
bool is_kept(const Dropout& dropout, Weight weight) {
  if (dropout.probability == 0) return true;
  const auto [seed, offset] = std::get<Dropout::Key>(dropout.key);
  const std::uint64_t key = seed + offset * 0x9E37'79B9'7F4A'7C15;
  const Counter words = philox({low(weight.key_position / 8), low(weight.query_position),
                                low(weight.q_head), low(weight.request)},
                               {low(key), high(key)}, 7);
  const std::uint32_t word = words.at(weight.key_position % 8 / 2);
  const std::uint32_t draw = weight.key_position % 2 == 0 ? word % 0x10000 : word / 0x10000;
  return draw >= std::round(dropout.probability * 0x10000);
}

}  // namespace trunkline::test
