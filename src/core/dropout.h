// Which weights dropout keeps. Any thread can tell that of any weight, in any order.
#pragma once

#include "core/portable.h"

namespace trunkline {

/// A 64-bit product, in halves. The CPU has a twin for its vectors.
struct MultiplyWide {
  TL_INLINE void operator()(uint32_t a, uint32_t b, uint32_t& high, uint32_t& low) const {
    const uint64_t product = uint64_t{a} * b;
    high = static_cast<uint32_t>(product >> 32);
    low = static_cast<uint32_t>(product);
  }
};

/// Philox4x32-7 of Salmon et al. (2011), in place of its counter. Seven rounds are the fewest that
/// pass the BigCrush tests.
template <class Word, class Multiply>
TL_INLINE void philox(Word (&x)[4], uint64_t key, Multiply multiply) {
  auto low_key = static_cast<uint32_t>(key);
  auto high_key = static_cast<uint32_t>(key >> 32);
  for (int round = 0; round < 7; ++round, low_key += 0x9E3779B9, high_key += 0xBB67AE85) {
    Word high[2];
    Word low[2];
    multiply(x[0], 0xD2511F53, high[0], low[0]);
    multiply(x[2], 0xCD9E8D57, high[1], low[1]);
    x[0] = high[1] ^ x[1] ^ low_key;
    x[1] = low[1];
    x[2] = high[0] ^ x[3] ^ high_key;
    x[3] = low[0];
  }
}

struct Dropper {
  static constexpr int kBlockKeys = 8;  ///< one draw has 16 bits for each

  bool is_on = false;
  uint32_t threshold = 0;  ///< a weight is dropped if its 16 bits are below this
  float gain = 1;          ///< of those that are kept
  uint64_t seed = 0;
  uint64_t offset = 0;
  const int64_t* stored = nullptr;  ///< if not null, the seed and the offset are read from here
  int64_t stored_stride = 0;

  TL_INLINE uint64_t key() const {
    constexpr uint64_t kSpread = 0x9E3779B97F4A7C15;
    if (stored == nullptr) return seed + offset * kSpread;
    return static_cast<uint64_t>(stored[0]) +
           static_cast<uint64_t>(stored[stored_stride]) * kSpread;
  }

  /// Bit j is set if the query keeps its weight for the key at position 8 `block` + j.
  template <class Word, class Multiply = MultiplyWide>
  TL_INLINE Word kept(uint64_t of_call, Word block, Word position, Word q_head, Word request,
                      Multiply multiply = {}) const {
    Word draws[4] = {block, position, q_head, request};
    philox(draws, of_call, multiply);
    // A draw that reaches the threshold carries into bit 16.
    const uint32_t rest = 0x10000 - threshold;
    Word bits{};
    for (int i = 0; i < 4; ++i) {
      bits |= ((draws[i] & 0xFFFF) + rest) >> 16 << 2 * i;
      bits |= ((draws[i] >> 16) + rest) >> 16 << (2 * i + 1);
    }
    return bits;
  }
};

}  // namespace trunkline
