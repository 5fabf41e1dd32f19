#include "device/barrier.h"

#include <cstdlib>

#include "device/block.h"

namespace trunkline::cuda_model {
namespace {

constexpr int64_t kMaxCount = (1 << 20) - 1;

// A barrier's word holds this plus its index in the block's list, which no stray data is likely to.
constexpr uint64_t kTag = 0xBA22'1E25'0000'0000;

ptrdiff_t checked_offset(const ptx::Barrier* barrier) {
  const SharedMemory& shared = block().shared;
  return shared.at(barrier, sizeof(uint64_t), alignof(uint64_t), "mbarrier") - shared.data();
}

}  // namespace

MBarrier& MBarrier::of(const ptx::Barrier& barrier) {
  const ptrdiff_t offset = checked_offset(&barrier);
  const uint64_t index = barrier.word - kTag;
  if (index >= block().barriers.size()) {
    fault("the mbarrier at shared offset ", offset, " is not initialised, or was overwritten");
  }
  return block().barriers[index];
}

MBarrier::MBarrier(ptrdiff_t shared_offset, uint32_t arrivals)
    : shared_offset_(shared_offset), arrivals_per_phase_(arrivals), pending_arrivals_(arrivals) {
  if (arrivals < 1 || arrivals > kMaxCount)
    fault("an mbarrier cannot count ", arrivals, " arrivals");
}

void MBarrier::owe(int64_t arrivals, int64_t bytes) {
  pending_arrivals_ += arrivals;
  pending_bytes_ += bytes;
  if (pending_arrivals_ < 0) fault("too many arrivals at ", describe());
  if (pending_arrivals_ > kMaxCount || std::abs(pending_bytes_) > kMaxCount) {
    fault("a count overflows in ", describe());
  }
  if (pending_arrivals_ != 0 || pending_bytes_ != 0) return;
  ++phase_;
  pending_arrivals_ = arrivals_per_phase_;
  block().scheduler.wake(waiters_);
}

// A woken thread looks again, so one that is lapped by two phases hangs, as it would on a GPU.
void MBarrier::wait(uint32_t parity) {
  if (parity > 1) fault("waits for parity ", parity, ", which is neither 0 nor 1");
  while (phase_ % 2 == parity) block().scheduler.wait(waiters_, [this] { return describe(); });
}

std::string MBarrier::describe() const {
  return text("the mbarrier at shared offset ", shared_offset_, " (phase ", phase_, " lacks ",
              pending_arrivals_, " of ", arrivals_per_phase_, " arrivals and ", pending_bytes_,
              " bytes)");
}

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

using cuda_model::block;
using cuda_model::MBarrier;

void init(Barrier& barrier, uint32_t arrivals) {
  block().barriers.emplace_back(cuda_model::checked_offset(&barrier), arrivals);
  barrier.word = cuda_model::kTag + block().barriers.size() - 1;
}

// Arrivals yield, so that whoever they release can overwrite what this thread has yet to read.
void arrive(Barrier& barrier) {
  MBarrier::of(barrier).owe(-1, 0);
  block().scheduler.yield();
}

void arrive_expecting(Barrier& barrier, uint32_t bytes) {
  cuda_model::require_hopper_or_later("mbarrier.expect_tx");
  MBarrier::of(barrier).owe(0, bytes);
  arrive(barrier);
}

void wait(Barrier& barrier, uint32_t parity) { MBarrier::of(barrier).wait(parity); }

}  // namespace trunkline::ptx
