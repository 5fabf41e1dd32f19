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
  /// Of the run that `item()` was claimed with.
  const WorkItem* end() const { return end_; }

  /// kNoItem where it is not known yet.
  const WorkItem& next() {
    if (rest_.empty()) rest_ = source_.claim(source_.context, true);
    return first_of_rest();
  }

  void advance() {
    if (rest_.empty()) rest_ = source_.claim(source_.context, false);
    item_ = &first_of_rest();
    end_ = items_ + rest_.end;
    ++rest_.begin;
  }

 private:
  const WorkItem& first_of_rest() const { return rest_.empty() ? kNoItem : items_[rest_.begin]; }

  const WorkItem* items_;
  ItemSource source_;
  const WorkItem* item_ = nullptr;
  const WorkItem* end_ = nullptr;
  Range rest_;  ///< claimed, and after `item_`
};

}  // namespace trunkline::cpu::TL_ISA
