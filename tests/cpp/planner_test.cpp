// What the planner decides, as its stats show it.
#include <algorithm>

#include "fixture.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Planner);

/// Plans without filling the caches, whose values the planner must not read.
PlanStats stats_of(Case spec, Device device) {
  return Scenario(std::move(spec), Scenario::kTablesOnly).plan(device).stats();
}

TEST_P(Planner, ReadsEachByteOfAShuffledDeepForestOnce) {
  for (const int page_size : {1, 16, 256}) {
    SCOPED_TRACE(page_size);
    const Requests forest = tree(2, {1024, 512, 768, 512, 512, 9}) + tree(3, {512, 1024, 100}) +
                            comb(4, 512, 30) + lengths({0, 700});
    const Scenario scenario(
        {.requests = shuffled(forest, page_size), .heads = {4, 1}, .page_size = page_size},
        Scenario::kTablesOnly);
    const PlanStats stats = scenario.plan(device()).stats();
    EXPECT_EQ(stats.kv_bytes_read, scenario.distinct_kv_bytes);
    EXPECT_EQ(stats.shared_nodes, 31 + 4 + 4);
    EXPECT_EQ(stats.declined_nodes, 0);
  }
}

TEST_P(Planner, SharesMostOfADeepComb) {
  const Scenario scenario({.requests = shuffled(comb(100, 256, 5)), .heads = {4, 1}},
                          Scenario::kTablesOnly);
  EXPECT_LT(scenario.plan(device()).stats().kv_bytes_read, scenario.per_request_kv_bytes / 5);
}

TEST_P(Planner, SharesATrunkWhoseStartTheWindowHasEvicted) {
  const Scenario scenario({.requests = behind(4096, copies(8, 16)), .plan = {.window = {2047, 0}}},
                          Scenario::kTablesOnly);
  EXPECT_EQ(scenario.plan(device()).stats().kv_bytes_read, scenario.distinct_kv_bytes);
}

TEST_P(Planner, AWindowFarAheadDoesNotSpoilTheOthersSharing) {
  const Scenario scenario({.requests = behind(8192, copies(32, 16) + lengths({4000})),
                           .heads = {4, 1},
                           .plan = {.window = {4095, 0}}},
                          Scenario::kTablesOnly);
  EXPECT_LT(scenario.plan(device()).stats().kv_bytes_read, scenario.per_request_kv_bytes / 8);
}

TEST_P(Planner, ALongPrefillWritesItsOutputDirectly) {
  const PlanStats stats = stats_of(
      {.requests = with_queries({8192}, lengths({8192})), .heads = {32, 8}, .dims = {8}}, device());
  EXPECT_EQ(stats.workspace_bytes, 0);
}

TEST_P(Planner, AMiddlingCausalPrefillWritesItsOutputDirectly) {
  const PlanStats stats = stats_of(
      {.requests = with_queries({2048}, lengths({2048})), .heads = {32, 8}, .dims = {8}}, device());
  EXPECT_EQ(stats.workspace_bytes, 0);
}

TEST_P(Planner, PrefillChunksOfDifferentRequestsShareAPrefix) {
  const Scenario scenario(
      {.requests = with_queries({16, 20, 17, 24}, behind(4096, copies(4, 30))), .heads = {2, 2}},
      Scenario::kTablesOnly);
  const Plan plan = scenario.plan(device());
  EXPECT_EQ(plan.stats().kv_bytes_read, scenario.distinct_kv_bytes) << plan.describe();
}

TEST_P(Planner, SharesSinkTokensAndTheWindowAlike) {
  const Scenario scenario(
      {.requests = behind(8192, copies(8, 16)), .plan = {.window = {2047, 0}, .sink_tokens = 1024}},
      Scenario::kTablesOnly);
  const Plan plan = scenario.plan(device());
  EXPECT_EQ(plan.stats().kv_bytes_read, scenario.distinct_kv_bytes);
  EXPECT_EQ(plan.stats().shared_nodes, 2);
  EXPECT_NE(plan.describe().find("sink tokens"), std::string::npos);
}

TEST_P(Planner, ReadsADenseRowThatBatchIndexRepeatsOnce) {
  const Scenario scenario({.requests = behind(2000, copies(8, 0)) + lengths({50}),
                           .heads = {4, 1},
                           .keys = Keys::dense,
                           .batch_index = true},
                          Scenario::kTablesOnly);
  EXPECT_EQ(scenario.plan(device()).stats().kv_bytes_read, scenario.distinct_kv_bytes);
}

TEST_P(Planner, SharesALongTrunkOfOneKvHead) {
  const PlanStats stats =
      stats_of({.requests = behind(4000, copies(8, 1)), .heads = {8, 1}}, device());
  EXPECT_EQ(stats.kv_bytes_saved, 7 * 4000 * 2 * 128 * 2);
}

// With so many rows on so short a trunk, sharing could lose in two ways: by moving more bytes of
// partial states than it saves of K and V, or by leaving the whole trunk to a few workers.
TEST_P(Planner, SharesAShortTrunkOfManyRequestsOnlyAtAGain) {
  // The trunk's 1,024 rows, in the least tiles that each kind of device makes.
  const std::int64_t whole_tiles = 1024 / (device().is_cpu() ? 64 : 128);
  for (const int workers : {2, 8, 132}) {
    GetParam().resize(workers);
    for (const int own_tokens : {0, 16}) {
      SCOPED_TRACE(testing::Message() << workers << " workers, " << own_tokens << " own tokens");
      Case spec{.requests = behind(128, copies(128, own_tokens)), .heads = {8, 1}};
      const PlanStats on = stats_of(spec, device());
      spec.plan.share = false;
      const PlanStats off = stats_of(spec, device());
      EXPECT_EQ(on.shared_nodes + on.declined_nodes, 1);
      EXPECT_LE(on.kv_bytes_read + 2 * on.workspace_bytes,
                off.kv_bytes_read + 2 * off.workspace_bytes);
      EXPECT_GE(std::min(on.workers, on.work_items), std::min(off.workers, whole_tiles));
      if (device().is_cpu() && workers == 2 && own_tokens == 0) {
        EXPECT_EQ(on.workspace_bytes, 0) << "the trunk is divided by rows, which need no states";
      }
    }
  }
}

TEST_P(Planner, DeclinesACommonRangeTooShortToPay) {
  const PlanStats stats =
      stats_of({.requests = behind(2, copies(8, 500)), .heads = {8, 1}, .page_size = 1}, device());
  EXPECT_EQ(stats.shared_nodes, 0);
  EXPECT_EQ(stats.declined_nodes, 1);
  EXPECT_EQ(stats.kv_bytes_saved, 0);
}

TEST_P(Planner, SchedulesStrangersAsWithSharingOff) {
  const Requests requests = shuffled(copies(20, 500) + lengths({0, 1, 17, 4000}));
  const PlanStats on = stats_of({.requests = requests}, device());
  const PlanStats off = stats_of({.requests = requests, .plan = {.share = false}}, device());
  EXPECT_EQ(on.shared_nodes + on.declined_nodes, 0);
  EXPECT_EQ(on.kv_bytes_read, off.kv_bytes_read);
  EXPECT_EQ(on.work_items, off.work_items);
  EXPECT_EQ(on.workers, off.workers);
  EXPECT_EQ(on.workspace_bytes, off.workspace_bytes);
}

TEST_P(Planner, SharesNothingWhenToldNotTo) {
  const PlanStats stats =
      stats_of({.requests = behind(1024, copies(8, 1)), .plan = {.share = false}}, device());
  EXPECT_EQ(stats.shared_nodes, 0);
  EXPECT_EQ(stats.kv_bytes_saved, 0);
}

TEST_P(Planner, CutsARangeIntoTheSplitsAskedFor) {
  const auto with_splits = [](int count) {
    return stats_of({.requests = lengths({8192}), .heads = {4, 1}, .plan = {.num_splits = count}},
                    device());
  };
  EXPECT_EQ(with_splits(1).work_items, 1);
  EXPECT_EQ(with_splits(1).workspace_bytes, 0);
  EXPECT_EQ(with_splits(8).work_items, 8);
}

TEST_P(Planner, AbridgesTheDescriptionOfAWideForest) {
  Requests forest = behind(1, copies(2, 50));
  for (int count = 0; count < 100; ++count) forest = forest + behind(512, copies(2, 1));
  const Scenario scenario({.requests = forest, .heads = {1, 1}, .page_size = 1},
                          Scenario::kTablesOnly);
  const std::string text = scenario.plan(device()).describe();
  EXPECT_LT(std::ranges::count(text, '\n'), 50) << text;
  EXPECT_NE(text.find("more subtrees"), std::string::npos) << text;
  EXPECT_NE(text.find("1 common range too short"), std::string::npos) << text;
}

TEST_P(Planner, DescribesTheForest) {
  const Scenario scenario({.requests = behind(1232, copies(7, 3))}, Scenario::kTablesOnly);
  const Plan plan = scenario.plan(device());
  const std::string text = plan.describe();
  EXPECT_NE(text.find("7 requests"), std::string::npos) << text;
  EXPECT_NE(text.find("1232"), std::string::npos) << text;
}

}  // namespace
}  // namespace trunkline::test
