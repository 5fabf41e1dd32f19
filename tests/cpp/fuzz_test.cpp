// The fuzzer's trials from seeds, and odd views that those seeds seldom draw.
#include "call.h"
#include "fuzz/trials.h"

namespace trunkline::test {
namespace {

void expect_no_finding(bool (*trial)(Dice&), int seeds) {
  set_isa(info().isas.back());  // which every CPU has, so a seed fails everywhere or nowhere
  int refused = 0;
  for (int seed = 0; seed < seeds; ++seed) {
    Dice dice(seed);
    EXPECT_NO_THROW(refused += trial(dice) ? 1 : 0) << "seed " << seed;
  }
  EXPECT_GT(refused, seeds / 10);
  EXPECT_LT(refused, seeds - seeds / 10);
}

TEST(Fuzz, AttentionIsRightOrRefused) { expect_no_finding(try_attention, 300); }
TEST(Fuzz, GradientsAreRightOrRefused) { expect_no_finding(try_backward, 200); }
TEST(Fuzz, APagedCacheFollowsLists) { expect_no_finding(try_cache, 200); }

// Only UBSan sees it if the search for overlaps computes with them.
TEST(Fuzz, TheStrideOfASingleElementMayBeAnything) {
  Call call(Device::cpu(), Case{.requests = lengths({20})});
  call.outputs.out.strides[0] = INT64_MAX;
  call.inputs.q.strides[0] = INT64_MIN;
  call();
  EXPECT_TRUE(matches_reference(call.scenario, call.result));
}

TEST(Fuzz, AScaleOfNegativeRankIsNoScalar) {
  static constexpr float kOne = 1;
  expect_rejected({"rank -1", "k_scale",
                   [](Call& c) { c.run.k_scale = View{.data = &kOne, .device = {}, .rank = -1}; }},
                  Call(Device::cpu()));
}

}  // namespace
}  // namespace trunkline::test
