// The planner's primitives, on the host.
//
// The planner is a sequence of data-parallel steps over flat arrays, and touches its arrays only
// through these primitives. No call of a step's function reads what another call of it writes, so a
// thread block can stand in for this class, with a warp as a team.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "core/portable.h"

namespace trunkline::plan {

class HostExecutor {
 public:
  /// The threads that work on one element of a `for_each_team`.
  struct Team {
    template <class Function>
    void for_each(int32_t count, Function function) const {
      for (int32_t i = 0; i < count; ++i) function(i);
    }

    /// The first index that passes `test`, or `count`.
    template <class Test>
    int32_t find_first(int32_t count, Test test) const {
      // Whole blocks are tested without a branch, which lets the compiler vectorise them.
      constexpr int32_t kBlock = 64;
      int32_t first = 0;
      for (; first + kBlock <= count; first += kBlock) {
        int32_t found = 0;
        for (int64_t i = first; i < int64_t{first} + kBlock; ++i) found |= test(i) ? 1 : 0;
        if (found != 0) break;
      }
      while (first < count && !test(first)) ++first;
      return first;
    }

    template <class Function>
    void once(Function function) const {
      function();
    }
  };

  /// Forgets all arrays but keeps their memory, so that planning a like batch allocates nothing.
  void reset() { used_ = 0; }

  /// Uninitialised, and valid until `reset`.
  template <class T>
  T* allocate(int64_t count) {
    static_assert(std::is_trivially_copyable_v<T>);
    if (used_ == blocks_.size()) blocks_.emplace_back();
    Block& block = blocks_[used_++];
    const size_t bytes = count * sizeof(T);
    if (block.bytes < bytes || !block.memory) {
      const size_t roomy = with_room_to_grow(bytes);
      block = {std::make_unique_for_overwrite<std::byte[]>(roomy), roomy};
    }
    return reinterpret_cast<T*>(block.memory.get());
  }

  size_t bytes_held() const {
    size_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    return bytes;
  }

  template <class Function>
  void for_each(int32_t count, Function function) const {
    Team{}.for_each(count, function);
  }

  template <class Function>
  void for_each_team(int32_t count, Function function) const {
    for (int32_t i = 0; i < count; ++i) function(i, Team{});
  }

  template <class Test>
  int32_t find_first(int32_t count, Test test) const {
    int32_t first = 0;
    while (first < count && !test(first)) ++first;
    return first;
  }

  /// Of integers, so that the order of summation cannot matter.
  template <class Value>
  int64_t sum(int32_t count, Value value) const {
    int64_t total = 0;
    for (int32_t i = 0; i < count; ++i) total += value(i);
    return total;
  }

  /// A new array of `count` + 1 running sums: entry i is the sum of the values before i.
  template <class Value>
  const int64_t* scan(int32_t count, Value value) {
    auto* sums = allocate<int64_t>(int64_t{count} + 1);
    scan(sums, count, value);
    return sums;
  }

  template <class Value>
  void scan(int64_t* sums, int32_t count, Value value) const {
    sums[0] = 0;
    for (int32_t i = 0; i < count; ++i) sums[i + 1] = sums[i] + value(i);
  }

  /// No two keys compare equal, so every sorting algorithm gives the same order.
  template <class Key>
  void sort(Key* keys, int32_t count) const {
    std::sort(keys, keys + count);
  }

 private:
  struct Block {
    std::unique_ptr<std::byte[]> memory;
    size_t bytes = 0;
  };

  std::vector<Block> blocks_;
  size_t used_ = 0;
};

}  // namespace trunkline::plan
