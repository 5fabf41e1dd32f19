#include "device/wgmma.h"

#include <algorithm>

#include "device/block.h"
#include "device/descriptor.h"
#include "device/fp8_product.h"
#include "device/fragments.h"

namespace trunkline::cuda_model {
namespace {

constexpr int kMaxColumns = 256;

int rank_in_warpgroup() { return block().scheduler.thread() % kWarpgroupThreads; }

/// Calls `take(mn - first, k, bits)` for each 16 bits of `count` rows of A or columns of B.
template <class Take>
void read_operand(uint64_t bits, Major major, int first, int count, SharedMemory::Time proxy_fence,
                  Take take) {
  const Descriptor descriptor(bits, major);
  const auto chunk_at = [&](int mn, int k) {
    std::array<uint16_t, 8> chunk;
    const uint32_t address = descriptor.address(first + mn, k);
    std::memcpy(&chunk, block().shared.through_async_proxy(address, proxy_fence), kChunkBytes);
    return chunk;
  };
  const bool along_k = major == Major::k;
  for (int mn = 0; mn < count; mn += along_k ? 1 : 8) {
    for (int k = 0; k < kDepth; k += along_k ? 8 : 1) {
      const auto chunk = chunk_at(mn, k);
      for (int i = 0; i < 8; ++i) {
        take(along_k ? mn : mn + i, along_k ? k + i : k, chunk[i]);
      }
    }
  }
}

}  // namespace

Warpgroup::Member& Warpgroup::member() { return members_[rank_in_warpgroup()]; }

Warpgroup::Step& Warpgroup::take_step(const std::optional<Wgmma>& instruction) {
  const size_t index = member().steps++ - completed_steps_;
  if (index == steps_.size()) steps_.emplace_back().instruction = instruction;
  Step& step = steps_[index];
  if (step.instruction != instruction) fault("its wgmma differs from the rest of its warpgroup's");
  ++step.threads;
  return step;
}

void Warpgroup::issue(const Wgmma& instruction, float* d, const uint32_t* a_registers) {
  if (!member().fenced) fault("the first wgmma needs a wgmma_fence before it");
  Accumulator& accumulator = member().borrow(d, instruction.columns / 2);
  accumulator.last_batch = member().batches;

  Step& step = take_step(instruction);
  const int rank = rank_in_warpgroup();
  step.a_registers[rank] = a_registers;
  step.sums[rank] = accumulator.sums.data();
  SharedMemory::Time& proxy_fence = step.proxy_fences[rank / kWarpThreads];
  proxy_fence = std::max(proxy_fence, block().shared.last_fence(ptx::thread_index()));
}

void Warpgroup::commit() {
  ++member().batches;
  if (take_step(std::nullopt).threads < kWarpgroupThreads) return;
  block().scheduler.start(waiters_, [this] { complete_oldest_batch(); });
}

void Warpgroup::wait(int pending) {
  Member& self = member();
  const int64_t batches = self.batches - pending;
  while (completed_batches_ < batches) {
    block().scheduler.wait(waiters_,
                           [] { return "wgmma that part of the warpgroup never commits"; });
  }
  const auto done = [=](const Accumulator& each) { return each.last_batch < batches; };
  for (const Accumulator& accumulator : self.accumulators) {
    if (done(accumulator)) accumulator.give_back();
  }
  std::erase_if(self.accumulators, done);
}

bool Warpgroup::idle() const {
  return steps_.empty() && std::all_of(members_.begin(), members_.end(), [](const Member& each) {
           return each.accumulators.empty();
         });
}

void Warpgroup::complete_oldest_batch() {
  for (bool more = true; more; steps_.pop_front(), ++completed_steps_) {
    more = steps_.front().instruction.has_value();
    if (!more) continue;
    (steps_.front().instruction->format == Format::e4m3 ? execute_fp8 : execute)(steps_.front());
  }
  ++completed_batches_;
  block().scheduler.wake(waiters_);
}

void Warpgroup::execute(const Step& step) {
  const Wgmma& wgmma = *step.instruction;
  WarpProduct<kMaxColumns> product;
  read_operand(
      wgmma.b, wgmma.b_major, 0, wgmma.columns, step.proxy_fence_for_b(),
      [&](int column, int k, uint16_t bits) { product.b[k][column] = decode(wgmma.format, bits); });

  for (int warp = 0; warp < kWarpgroupWarps; ++warp) {
    const uint32_t* const* a_registers = &step.a_registers[warp * kWarpThreads];
    if (a_registers[0] == nullptr) {
      read_operand(
          wgmma.a, wgmma.a_major, warp * kWarpRows, kWarpRows, step.proxy_fences[warp],
          [&](int row, int k, uint16_t bits) { product.a[row][k] = decode(wgmma.format, bits); });
    } else {
      for (int lane = 0; lane < kWarpThreads; ++lane) {
        product.take_a(lane, wgmma.format, a_registers[lane]);
      }
    }
    product.multiply(wgmma.columns);
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      float* sums = step.sums[warp * kWarpThreads + lane];
      if (!wgmma.accumulate) std::fill_n(sums, wgmma.columns / 2, 0.0F);
      product.add_to(lane, sums, wgmma.columns);
    }
  }
}

void Warpgroup::execute_fp8(const Step& step) {
  const Wgmma& wgmma = *step.instruction;
  Fp8Product product;
  read_operand(wgmma.b, Major::k, 0, Fp8Product::kColumns, step.proxy_fence_for_b(),
               [&](int column, int pair, uint16_t bits) {
                 product.set_b(2 * pair, column, {static_cast<uint8_t>(bits)});
                 product.set_b(2 * pair + 1, column, {static_cast<uint8_t>(bits >> 8)});
               });
  for (int first = 0; first < kWarpgroupThreads; first += kWarpThreads) {
    product.multiply(&step.a_registers[first], &step.sums[first], wgmma.accumulate);
  }
}

// Only wgmma of one shape are ordered among themselves, so only those may chain.
Warpgroup::Accumulator& Warpgroup::Member::borrow(float* registers, size_t count) {
  for (Accumulator& other : accumulators) {
    if (other.registers == registers && other.sums.size() == count) return other;
    if (other.registers < registers + count && registers < other.registers + other.sums.size()) {
      fault("its wgmma accumulator partly overlaps one that is in flight");
    }
  }
  accumulators.push_back({registers, std::vector<float>(registers, registers + count), 0});
  std::memset(registers, kPoison, count * sizeof(float));
  return accumulators.back();
}

void Warpgroup::Accumulator::give_back() const {
  uint32_t poisoned = ~0U;
  for (size_t i = 0; i < sums.size(); ++i) poisoned &= std::bit_cast<uint32_t>(registers[i]);
  if (poisoned != ~0U) fault("wrote to a wgmma accumulator that was in flight");
  std::copy(sums.begin(), sums.end(), registers);
}

// Lanes converge around a batch, but not at each wgmma in it, which would cost 128 switches.
void wgmma(const Wgmma& instruction, float* d, const uint32_t* a_registers) {
  block().warpgroup().issue(instruction, d, a_registers);
}

void wgmma_wait(int pending) {
  block().warpgroup().wait(pending);
  block().warp().converge("wgmma_wait");
}

}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

using cuda_model::block;

void wgmma_fence() {
  cuda_model::require_hopper("wgmma");  // no other wgmma instruction is of use without this one
  block().warp().converge("wgmma_fence");
  block().warpgroup().fence();
}

void wgmma_commit() {
  block().warp().converge("wgmma_commit");
  block().warpgroup().commit();
}

}  // namespace trunkline::ptx
