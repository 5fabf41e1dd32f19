#include "device/copy.h"

#include <cstring>

#include "cuda/ptx/copy.cuh"
#include "device/block.h"

namespace trunkline::cuda_model {

void CopyQueue::land_first(size_t count) {
  static constexpr std::byte kZeros[kChunkBytes] = {};
  for (; landed_ < count; ++landed_, in_flight_.pop_front()) {
    const Copy& copy = in_flight_.front();
    std::memcpy(copy.to, copy.from != nullptr ? copy.from : kZeros, copy.bytes);
    block().shared.note_cp_async(copy.to, copy.thread);
  }
}

namespace {

void start_copy(void* shared, const void* global, bool read, uint32_t bytes) {
  std::byte* to = block().shared.at(shared, bytes, bytes, "cp.async");
  if (read && global == nullptr) fault("cp.async reads from a null pointer");
  // The manual makes no exception for a source that is not read.
  if (reinterpret_cast<uintptr_t>(global) % bytes != 0) {
    fault("cp.async needs alignment to ", bytes, " bytes, but has the source ", global);
  }
  std::memset(to, kPoison, bytes);
  CopyQueue& copies = block().copies();
  copies.push({to, read ? global : nullptr, ptx::thread_index(), bytes});
  if (block().scheduler.completes_at_once()) copies.land_first(copies.issued());
}

}  // namespace
}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

using namespace cuda_model;

void copy_16_bytes(void* shared, const void* global, bool read) {
  start_copy(shared, global, read, kChunkBytes);
}

void copy_4_bytes(void* shared, const void* global, bool read) {
  start_copy(shared, global, read, 4);
}

void add_to_global(float* totals, const float (&values)[4], bool is_wanted) {
  require_hopper("red on a vector");
  if (!is_wanted) return;
  if (reinterpret_cast<uintptr_t>(totals) % sizeof values != 0)
    fault("red needs alignment to 16 bytes, but has ", totals);
  for (const float value : values) *totals++ += value;
}

void hold_for_copies(Barrier& barrier) {
  MBarrier& held = MBarrier::of(barrier);
  CopyQueue& copies = block().copies();
  held.owe(1, 0);
  block().scheduler.start(held.waiters(), [&held, &copies, count = copies.issued()] {
    copies.land_first(count);
    held.owe(-1, 0);
  });
}

void wait_for_copies() {
  CopyQueue& copies = block().copies();
  if (copies.idle()) return;
  Scheduler& scheduler = block().scheduler;
  scheduler.start(copies.waiter, [&copies, &scheduler] {
    copies.land_first(copies.issued());
    scheduler.wake(copies.waiter);
  });
  if (!copies.idle()) scheduler.wait(copies.waiter, [] { return "their cp.async"; });
}

}  // namespace trunkline::ptx
