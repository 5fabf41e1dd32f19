// Replaces the global operator new. The array forms call these by default. So does the nothrow one,
// but not under AddressSanitizer, whose blocks the operator delete below could not free.
#include "support/allocations.h"

#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <new>

namespace {

std::atomic<std::int64_t> count;
std::atomic<std::int64_t> all_bytes;
std::atomic<std::int64_t> held;

void* hold(void* memory) {
  held += static_cast<std::int64_t>(malloc_usable_size(memory));
  return memory;
}

void release(void* memory) {
  held -= static_cast<std::int64_t>(malloc_usable_size(memory));
  std::free(memory);
}

void* counted(std::size_t bytes, std::size_t alignment) {
  ++count;
  all_bytes += static_cast<std::int64_t>(bytes);
  void* memory = nullptr;
  if (posix_memalign(&memory, std::max(alignment, sizeof(void*)), bytes) != 0) {
    throw std::bad_alloc();
  }
  return hold(memory);
}

}  // namespace

std::int64_t trunkline::test::allocations() { return count; }
std::int64_t trunkline::test::allocated_bytes() { return all_bytes; }
std::int64_t trunkline::test::held_bytes() { return held; }

void* operator new(std::size_t bytes) { return counted(bytes, __STDCPP_DEFAULT_NEW_ALIGNMENT__); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return counted(bytes, static_cast<std::size_t>(alignment));
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++count;
  all_bytes += static_cast<std::int64_t>(bytes);
  return hold(std::malloc(bytes));
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t /*alignment*/) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  release(memory);
}
