// The backward pass asks the mask which queries see a key.
#include <gtest/gtest.h>

#include "core/mask.h"

namespace trunkline {
namespace {

void expect_viewers_are_those_that_see(const Mask& mask, int32_t first, int32_t length) {
  for (int32_t key = 0; key < length; ++key) {
    const Range viewers = mask.viewers(key, first, length);
    for (int32_t position = first - 2; position < length + 2; ++position) {
      const bool sees = position >= first && position < length &&
                        (mask.visible(position, length, Part::main).contains(key) ||
                         mask.visible(position, length, Part::sinks).contains(key));
      ASSERT_EQ(viewers.contains(position), sees)
          << "key " << key << " of " << length << " and position " << position << " from " << first
          << ", with window (" << mask.left << ", " << mask.right << "), chunk " << mask.chunk
          << " and " << mask.sinks << " sink tokens";
    }
  }
}

TEST(Mask, TheViewersOfAKeyAreThePositionsThatSeeIt) {
  constexpr int64_t kBounds[] = {0, 1, 4, INT32_MAX, Mask::kUnbounded};
  constexpr int32_t kCounts[] = {0, 1, 3, 7, kMaxLength};
  for (int i = 0; i < 5 * 5 * 5 * 5 && !HasFailure(); ++i) {
    const Mask mask{kBounds[i % 5], kBounds[i / 5 % 5], kCounts[i / 25 % 5], kCounts[i / 125]};
    if (mask.sinks > 0 && !mask.hides_early_keys()) continue;
    for (const int32_t first : {-5, 0, 4, 10, 11}) {
      expect_viewers_are_those_that_see(mask, first, 11);
    }
  }
}

}  // namespace
}  // namespace trunkline
