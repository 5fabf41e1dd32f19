// A thread's scratch memory.
#pragma once

#include <cstddef>

#include "cpu/kernel/prefetch.h"

namespace trunkline::cpu::TL_ISA {

/// Hands out arrays from a thread's scratch memory. Without memory, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(void* memory = nullptr) : memory_(static_cast<std::byte*>(memory)) {}

  template <class T>
  T* take(int count) {
    const size_t offset = used_;
    used_ += round_up(count * sizeof(T), kCacheLine);
    return memory_ == nullptr ? nullptr : reinterpret_cast<T*>(memory_ + offset);
  }

  size_t used() const { return used_; }

 private:
  std::byte* memory_;
  size_t used_ = 0;
};

}  // namespace trunkline::cpu::TL_ISA
