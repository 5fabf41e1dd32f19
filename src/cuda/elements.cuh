// A few neighbouring elements of a row, between global memory and fp32 registers.
#pragma once

#include <cstring>
#include <type_traits>

#include "cuda/ptx/math.cuh"

namespace trunkline::cuda {

constexpr int kWarpSize = 32;

TL_DEVICE int lane_index() { return ptx::thread_index() & (kWarpSize - 1); }

/// Through a shuffle, so that the compiler knows that all lanes agree.
TL_DEVICE int warp_index() { return ptx::shuffle(ptx::thread_index() / kWarpSize, 0); }

/// The thread's index, though the compiler cannot tell. So what depends on it stays inside the
/// enclosing loop, where the addresses of all a kernel's loops would otherwise be held at once.
TL_DEVICE int fresh_thread_index() { return ptx::shuffle(ptx::thread_index(), lane_index()); }

/// Comes before a kernel's first access to global memory. In this order, the next kernel starts
/// only once all that came before this one is complete.
TL_DEVICE void follow_prior_kernel() {
  ptx::wait_for_prior_kernel();
  ptx::launch_dependents();
}

/// What one instruction moves.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Packet {
  T elements[kCount];

  TL_DEVICE static bool fits(const T* address) {
    return reinterpret_cast<uintptr_t>(address) % sizeof(Packet) == 0;
  }

  TL_DEVICE static Packet round(const float (&values)[kCount]) {
    Packet packet;
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (std::is_same_v<T, float>) {
        packet.elements[i] = values[i];
        packet.elements[i + 1] = values[i + 1];
      } else {
        const uint32_t pair = ptx::pack<T>(values[i], values[i + 1]);
        memcpy(&packet.elements[i], &pair, sizeof pair);
      }
    }
    return packet;
  }

  TL_DEVICE float operator[](int i) const {
    if constexpr (std::is_same_v<T, float>) {
      return elements[i];
    } else {
      return ptx::widen(elements[i]);
    }
  }

  /// Of `count` elements at most, at any address; the rest are zero.
  TL_DEVICE static Packet load(const T* from, int count) {
    if (count >= kCount && fits(from)) return *reinterpret_cast<const Packet*>(from);
    Packet packet{};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) packet.elements[i] = from[i];
    }
    return packet;
  }

  TL_DEVICE void store(T* to, int count) const {
    if (count >= kCount && fits(to)) {
      *reinterpret_cast<Packet*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) to[i] = elements[i];
    }
  }
};

/// For kernels that give one warp to each vector.
struct WarpPerVector {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / kWarpSize;
  static constexpr int kPerLane = 4;

  static int64_t blocks(int64_t vectors) { return ceil_div(vectors, kWarps); }

  TL_DEVICE static int64_t index() {
    return int64_t{ptx::block_index()} * kWarps + ptx::thread_index() / kWarpSize;
  }
};

}  // namespace trunkline::cuda
