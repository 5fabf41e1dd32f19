// How the CPU's threads divide a plan's items as they run.
#pragma once

#include "cpu/kernels.h"
#include "cpu/threads.h"

namespace trunkline::cpu {

/// Hands out a plan's shares, and then its queued items.
class Claims {
 public:
  explicit Claims(const Work& work) : work_(work), shares_(work.tally->shares) {}

  ItemSource source() {
    return {[](void* self, bool is_early) { return static_cast<Claims*>(self)->claim(is_early); },
            this};
  }

 private:
  Range claim(bool is_early) {
    // A busy thread must not take what another, late or about to finish, could start sooner.
    const Tally& tally = *work_.tally;
    const int64_t left = shares_.left() + tally.queued - taken_.load(std::memory_order_relaxed);
    if (is_early && left < tally.workers) return {};
    while (const std::optional<int64_t> share = shares_.take()) {
      const Range items{work_.share_begin[*share], work_.share_begin[*share + 1]};
      if (!items.empty()) return items;
    }
    return claim_queued();
  }

  /// Small items go out several at a time. They are neighbouring heads, whose rows share lines and
  /// pages of memory.
  Range claim_queued() {
    constexpr int64_t kScoresPerClaim = 1 << 15;
    constexpr int32_t kLeastClaimsLeft = 4;  // for each thread
    const Tally& tally = *work_.tally;
    const int32_t first = work_.share_begin[tally.shares];
    int32_t taken = taken_.load(std::memory_order_relaxed);
    int32_t count = 0;
    do {
      if (taken == tally.queued) return {};
      const int32_t most = (tally.queued - taken) / (kLeastClaimsLeft * tally.workers);
      int64_t scores = 0;
      count = 0;
      do {
        const WorkItem& item = work_.items[first + taken + count];
        scores += int64_t{item.rows.size()} * item.heads.size() * item.tokens.size();
      } while (++count < most && scores < kScoresPerClaim);
    } while (!taken_.compare_exchange_weak(taken, taken + count, std::memory_order_relaxed));
    return {first + taken, first + taken + count};
  }

  const Work& work_;
  Tickets shares_;
  std::atomic<int32_t> taken_ = 0;
};

}  // namespace trunkline::cpu
