// The planner's primitives, on the host.
//
// The planner is a sequence of data-parallel steps over flat arrays, and touches its arrays only
// through these primitives. No call of a step's function reads what another call of it writes, so a
// thread block can stand in for this class: cuda/block_executor.cuh. There, every thread runs the
// code between the steps, which therefore may not read what the next step writes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <vector>

#include "plan/kept.h"

namespace trunkline::plan {

class HostExecutor {
 public:
  using Mark = size_t;

  Mark mark() const { return used_; }

  /// Forgets the arrays since `mark` but keeps their memory, so that planning a like batch
  /// allocates nothing.
  void rewind(Mark mark = 0) { used_ = mark; }

  /// Uninitialised, and valid until the end of the stage.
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

  /// Likewise, but valid until the next batch.
  template <class T>
  T* keep(T* Kept::* /*name*/, int64_t count) {
    return allocate<T>(count);
  }

  size_t bytes_held() const {
    size_t bytes = 0;
    for (const Block& block : blocks_) bytes += block.bytes;
    return bytes;
  }

  template <class Function>
  static void once(Function function) {
    function();
  }

  template <class Function>
  static void for_each(int32_t count, Function function) {
    for (int32_t i = 0; i < count; ++i) function(i);
  }

  template <class T, class Value>
  static void fill(T* array, int32_t count, Value value) {
    for (int64_t i = 0; i < count; ++i) array[i] = value(i);
  }

  /// Calls `function(i, j)` for each j from `sums[i]` up to `sums[i + 1]`, where `sums` is a scan.
  template <class Function>
  static void expand(const int64_t* sums, int32_t count, Function function) {
    for (int32_t i = 0; i < count; ++i) {
      for (int64_t j = sums[i]; j < sums[i + 1]; ++j) function(i, static_cast<int32_t>(j));
    }
  }

  /// The first index that passes `test`, or `count`. Any index may be tested, more than once.
  template <class Test>
  static int32_t find_first(int32_t count, Test test) {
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

  template <class Test>
  static bool any(int32_t count, Test test) {
    return find_first(count, test) < count;
  }

  /// Of integers, so that the order of summation cannot matter.
  template <class Value>
  static int64_t sum(int32_t count, Value value) {
    int64_t total = 0;
    for (int32_t i = 0; i < count; ++i) total += value(i);
    return total;
  }

  /// A new array of `count` + 1 running sums: entry i is the sum of the values before i.
  template <class Value>
  const int64_t* scan(int32_t count, Value value) {
    auto* sums = allocate<int64_t>(int64_t{count} + 1);
    sums[0] = 0;
    for (int32_t i = 0; i < count; ++i) sums[i + 1] = sums[i] + value(i);
    return sums;
  }

  /// No two keys compare equal, so every sorting algorithm gives the same order.
  template <class Key>
  static void sort(Key* keys, int32_t count) {
    std::sort(keys, keys + count);
  }

  // Within a step, several calls may apply these to one value.
  static void add(int32_t& total, int32_t value) { total += value; }
  static void raise(int32_t& largest, int32_t value) { largest = greater(largest, value); }

 private:
  struct Block {
    std::unique_ptr<std::byte[]> memory;
    size_t bytes = 0;
  };

  std::vector<Block> blocks_;
  size_t used_ = 0;
};

}  // namespace trunkline::plan
