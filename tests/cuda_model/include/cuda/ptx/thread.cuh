// The model's twin of src/cuda/ptx/thread.cuh.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstring>

#include "core/portable.h"

#define TL_DEVICE inline
#define TL_OUTLINED inline

namespace trunkline::cuda_model {
uint64_t shuffle_bits(uint64_t bits, int from_lane);
void shrink_registers(int registers);
void grow_registers(int registers);
}  // namespace trunkline::cuda_model

namespace trunkline::ptx {

int thread_index();
int block_index();
int block_count();
int block_threads();

[[noreturn]] void trap();

// Only one thread runs at a time.
inline int32_t atomic_add(int32_t& target, int32_t value) { return (target += value) - value; }
inline void atomic_max(int32_t& target, int32_t value) { target = std::max(target, value); }

void add_to_global(float* totals, const float (&values)[4], bool is_wanted);

void* dynamic_shared();
uint32_t shared_address(const void* pointer);

void sync_block();
bool sync_block_any(bool vote);
void sync_some(int name, int threads);
void sync_warp();
uint32_t ballot(bool vote);

template <class T>
T shuffle(T value, int from_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = cuda_model::shuffle_bits(bits, from_lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int lane_mask) {
  return shuffle(value, thread_index() ^ lane_mask);
}

template <int kRegisters>
void shrink_registers() {
  cuda_model::shrink_registers(kRegisters);
}

template <int kRegisters>
void grow_registers() {
  cuda_model::grow_registers(kRegisters);
}

inline void launch_dependents() {}
void wait_for_prior_kernel();

}  // namespace trunkline::ptx
