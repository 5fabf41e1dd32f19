#include "api/overlap.h"

#include <algorithm>
#include <cstdlib>

#include "core/portable.h"

namespace trunkline::api {
namespace {

/// The offsets that some axes reach: any sum of up to `steps` of each `stride`, in bytes.
class Offsets {
 public:
  void add_axes(const View& view) {
    for (int axis = 0; axis < view.rank; ++axis) {
      if (view.shape[axis] == 1) continue;  // its stride may be anything
      add({std::abs(view.strides[axis]) * size_of(view.dtype), view.shape[axis] - 1});
    }
    add({1, size_of(view.dtype) - 1});
  }

  /// Takes the longest stride first, and tries only the counts that the rest can complete.
  // NOLINTNEXTLINE(misc-no-recursion): once per axis
  bool reaches(int64_t offset, int first = 0) {
    if (first == count_) return offset == 0;
    const auto [stride, steps] = terms_[first];
    const int64_t least = ceil_div(greater<int64_t>(offset - extent(first + 1), 0), stride);
    for (int64_t n = lesser(offset / stride, steps); n >= least && tries_left_-- > 0; --n) {
      if (reaches(offset - n * stride, first + 1)) return true;
    }
    return false;
  }

  int64_t extent(int first = 0) const {
    int64_t total = 0;
    for (int i = first; i < count_; ++i) total += terms_[i].stride * terms_[i].steps;
    return total;
  }

  bool is_nested() const {
    for (int i = 0; i < count_; ++i) {
      if (terms_[i].stride <= extent(i + 1)) return false;
    }
    return !repeats_;
  }

 private:
  struct Term {
    int64_t stride;
    int64_t steps;
  };

  void add(Term term) {
    if (term.steps == 0) return;
    int place = 0;
    while (place < count_ && terms_[place].stride > term.stride) ++place;
    if (term.stride == 0 || (place < count_ && terms_[place].stride == term.stride)) {
      repeats_ = true;
      if (term.stride != 0) terms_[place].steps += term.steps;
      return;
    }
    for (int i = count_++; i > place; --i) terms_[i] = terms_[i - 1];
    terms_[place] = term;
  }

  std::array<Term, 2 * View::kMaxRank + 1> terms_{};
  int count_ = 0;
  bool repeats_ = false;
  int tries_left_ = 1000;
};

struct Bounds {
  intptr_t first;
  intptr_t last;

  explicit Bounds(const View& view)
      : first(reinterpret_cast<intptr_t>(view.data)), last(first + size_of(view.dtype) - 1) {
    for (int axis = 0; axis < view.rank; ++axis) {
      const int64_t reach = view.strides[axis] * (view.shape[axis] - 1) * size_of(view.dtype);
      (reach < 0 ? first : last) += reach;
    }
  }
};

}  // namespace

// Counting up from a's first byte and down from b's last, the two meet if the counts can add up to
// the distance between those bytes.
bool overlap(const View& a, const View& b) {
  const Bounds of_a(a);
  const Bounds of_b(b);
  if (of_a.last < of_b.first || of_b.last < of_a.first) return false;
  Offsets both;
  both.add_axes(a);
  both.add_axes(b);
  return both.reaches(of_b.last - of_a.first);
}

bool may_overlap_itself(const View& view) {
  Offsets offsets;
  offsets.add_axes(view);
  return !offsets.is_nested();
}

}  // namespace trunkline::api
