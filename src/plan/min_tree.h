// Searches and minima over an array, in time logarithmic in the distance covered.
#pragma once

#include "core/portable.h"

namespace trunkline::plan {

/// A complete binary tree in one array: node n has children 2n and 2n + 1, and their minimum.
class MinTree {
 public:
  template <class Executor, class Value>
  TL_PORTABLE MinTree(Executor& exec, int32_t count, Value value) {
    while (leaves_ < count) leaves_ *= 2;
    int32_t* nodes = nodes_ = exec.template allocate<int32_t>(2 * int64_t{leaves_});
    exec.for_each(leaves_,
                  [&](int32_t i) { nodes[leaves_ + i] = i < count ? value(i) : INT32_MAX; });
    for (int32_t level = leaves_ / 2; level > 0; level /= 2) {
      exec.for_each(level, [&](int64_t i) {
        nodes[level + i] = lesser(nodes[2 * (level + i)], nodes[2 * (level + i) + 1]);
      });
    }
  }

  TL_INLINE int32_t operator[](int32_t i) const { return nodes_[leaves_ + i]; }

  /// From `start` on, in steps of kStep (1 or -1), the first index whose value is below `bound`.
  /// There must be one.
  template <int kStep>
  TL_INLINE int32_t first_below(int32_t start, int32_t bound) const {
    constexpr int kNearChild = kStep > 0 ? 0 : 1;
    int32_t node = leaves_ + start;
    while (nodes_[node] >= bound) {
      while ((node & 1) != kNearChild) node /= 2;
      node += kStep;
    }
    while (node < leaves_) {
      node = 2 * node + kNearChild;
      if (nodes_[node] >= bound) node += kStep;
    }
    return node - leaves_;
  }

  TL_INLINE int32_t minimum(Range range) const {
    int32_t least = INT32_MAX;
    for (Range at{leaves_ + range.begin, leaves_ + range.end}; !at.empty();
         at = {(at.begin + 1) / 2, at.end / 2}) {
      least = lesser(least, lesser(nodes_[at.begin], nodes_[at.end - 1]));
    }
    return least;
  }

 private:
  int32_t leaves_ = 1;
  int32_t* nodes_;
};

}  // namespace trunkline::plan
