// A set of a block's threads.
#pragma once

#include <array>
#include <bit>
#include <cstdint>

namespace trunkline::cuda_model {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
constexpr int kMaxBlockThreads = 1024;

class ThreadSet {
 public:
  static ThreadSet first(int threads) {
    ThreadSet set;
    for (int warp = 0; threads > 0; ++warp, threads -= kWarpThreads) {
      set.lanes_[warp] = threads < kWarpThreads ? (1U << threads) - 1 : ~0U;
      set.warps_ |= 1U << warp;
    }
    return set;
  }

  bool empty() const { return warps_ == 0; }
  uint32_t warps() const { return warps_; }
  uint32_t lanes(int warp) const { return lanes_[warp]; }

  void insert(unsigned thread) {
    lanes_[thread / kWarpThreads] |= 1U << thread % kWarpThreads;
    warps_ |= 1U << thread / kWarpThreads;
  }

  void erase(unsigned thread) {
    const unsigned warp = thread / kWarpThreads;
    lanes_[warp] &= ~(1U << thread % kWarpThreads);
    if (lanes_[warp] == 0) warps_ &= ~(1U << warp);
  }

  void take_all(ThreadSet& other) {
    warps_ |= other.warps_;
    for (; other.warps_ != 0; other.warps_ &= other.warps_ - 1) {
      const int warp = std::countr_zero(other.warps_);
      lanes_[warp] |= other.lanes_[warp];
      other.lanes_[warp] = 0;
    }
  }

 private:
  uint32_t warps_ = 0;  // those with any lane in the set
  std::array<uint32_t, kMaxBlockThreads / kWarpThreads> lanes_{};
};

}  // namespace trunkline::cuda_model
