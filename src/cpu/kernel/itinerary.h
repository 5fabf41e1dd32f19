// The items that a thread runs, in order.
#pragma once

#include "cpu/kernel/vector.h"
#include "cpu/kernels.h"

namespace trunkline::cpu::TL_ISA {

/// Follows a thread's last item.
inline constexpr WorkItem kNoItem{};

/// A thread claims its next run of items as late as it can, which balances the threads, but before
/// it finishes an item, so that the next one's memory can be on its way.
class Itinerary {
 public:
  Itinerary(const WorkItem* items, ItemSource source) : items_(items), source_(source) {
    advance();
  }

  bool is_over() const { return item_ == &kNoItem; }
  const WorkItem* item() const { return item_; }
  /// Of the items that follow `item()` in memory and are claimed already.
  const WorkItem* end() const { return items_ + (is_ahead_ ? item_ - items_ + 1 : rest_.end); }

  const WorkItem& next() {
    if (rest_.empty() && !is_ahead_) {
      rest_ = source_.claim(source_.context);
      is_ahead_ = true;
    }
    return rest_.empty() ? kNoItem : items_[rest_.begin];
  }

  void advance() {
    item_ = &next();
    ++rest_.begin;
    is_ahead_ = false;
  }

 private:
  const WorkItem* items_;
  ItemSource source_;
  const WorkItem* item_ = nullptr;
  Range rest_;             ///< claimed, and after `item_`
  bool is_ahead_ = false;  ///< `rest_` is another claim than that of `item_`
};

}  // namespace trunkline::cpu::TL_ISA
