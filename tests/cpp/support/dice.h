// The choices that make a random test: from a seed, or from a fuzzer's input.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <random>
#include <span>

namespace trunkline::test {

class Dice {
 public:
  explicit Dice(unsigned seed) : random_(seed) {}

  /// Each throw takes its own bytes, so changing one changes one choice. A fixed seed follows them.
  explicit Dice(std::span<const std::uint8_t> script) : script_(script) {}

  int between(int low, int high) {
    if (script_.empty()) return std::uniform_int_distribution(low, high)(random_);
    int thrown = 0;
    for (int rest = high - low; rest > 0 && !script_.empty(); rest >>= 8) {
      thrown = thrown << 8 | script_.front();
      script_ = script_.subspan(1);
    }
    return low + thrown % (high - low + 1);
  }

  int below(std::int64_t count) { return between(0, static_cast<int>(count) - 1); }
  bool one_in(int odds) { return between(1, odds) == 1; }

  template <class T>
  T among(std::initializer_list<T> choices) {
    return choices.begin()[below(std::ssize(choices))];
  }

 private:
  std::span<const std::uint8_t> script_;
  std::mt19937 random_;
};

}  // namespace trunkline::test
