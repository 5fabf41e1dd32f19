// The planner on a GPU gives exactly what it gives on the host. This reaches past the public API.
#include <algorithm>
#include <tuple>

#include "cases/cases.h"
#include "fixture.h"
#include "twins.h"

namespace trunkline::test {
namespace {

/// The planner reads no K or V, so the least of them will do.
Scenario tables_of(Case spec) {
  spec.dims = {8};
  return Scenario(std::move(spec), Scenario::kTablesOnly);
}

constexpr Dims kSmallLatent{72, 64, Cache::rope_apart};

bool is_spare(const WorkItem& item) { return item.rows.empty(); }

/// Whether each run of `gang` shares goes through the same tokens, with consecutive rows.
bool in_gangs_of(const std::vector<Share>& shares, std::size_t gang) {
  const auto keeps_step = [](const WorkItem& ahead, const WorkItem& item) {
    return is_spare(item) || (item.table == ahead.table && item.tokens == ahead.tokens &&
                              item.heads == ahead.heads && item.rows.begin == ahead.rows.end);
  };
  for (std::size_t i = 0; i < shares.size(); ++i) {
    if (i % gang > 0 && !std::ranges::equal(shares[i - 1], shares[i], keeps_step)) return false;
  }
  return !shares.empty() && shares.size() % gang == 0;
}

bool has_spares(const std::vector<Share>& shares) {
  return std::ranges::any_of(
      shares, [](const Share& share) { return std::ranges::any_of(share, is_spare); });
}

ON_EVERY_GPU(DevicePlanner);

TEST_P(DevicePlanner, MatchesTheHostOnRandomBatches) {
  const unsigned seeds = GetParam().modelled ? 40 : 300;
  const unsigned first = 1000 * info().gpus.at(device().index).sms;  // each back end has its own
  for (unsigned seed = first; seed < first + seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Case spec = random_case(seed);
    spec.precision = kBf16;
    const Scenario scenario(spec, Scenario::kTablesOnly);
    Twins(scenario, device()).expect_same_plan();
  }
}

TEST_P(DevicePlanner, MatchesTheHostOnRandomMixesOfFeatures) {
  const unsigned first = 1000 * info().gpus.at(device().index).sms;
  for (unsigned seed = first; seed < first + 30 && !HasFailure(); ++seed) {
    Case spec = random_mix(seed);
    SCOPED_TRACE(spec.name);
    spec.precision = kBf16;
    spec.tables_on_host = false;
    const Scenario scenario(spec, Scenario::kTablesOnly);
    Twins(scenario, device()).expect_same_plan();
  }
}

TEST_P(DevicePlanner, MatchesTheHostOnLargeForests) {
  const Requests levels = tree(4, {1024, 512, 256, 256, 128, 30});
  const Case cases[] = {
      {.name = "a trunk", .requests = behind(8192, copies(256, 100)), .heads = {4, 1}},
      {.name = "a tree", .requests = shuffled(levels), .heads = {8, 2}, .page_size = 64},
      {.name = "an invariant tree under a window",
       .requests = with_queries({1, 4}, shuffled(levels)),
       .heads = {3, 3},
       .page_size = 64,
       .plan = {.window = {1800, 0}, .batch_invariant = true},
       .csr = true},
      {.name = "a comb", .requests = shuffled(comb(300, 128, 5)), .heads = {2, 1}, .page_size = 64},
      {.name = "single tokens",
       .requests = shuffled(tree(3, {5000, 700, 300, 9})),
       .heads = {8, 1},
       .page_size = 1},
      {.name = "prefill", .requests = with_queries({2000, 1, 1}, behind(512, copies(9, 2000)))},
      {.name = "sink tokens, padding and an index",
       .requests =
           with_left_pad({5}, with_unused_queries({0, 2}, shuffled(tree(6, {1024, 512, 30})))),
       .heads = {4, 1},
       .plan = {.window = {400, 0}, .sink_tokens = 600},
       .batch_index = true},
      {.name = "past shared memory",
       .requests = shuffled(tree(110, {256, 64, 1})),
       .heads = {1, 1},
       .page_size = 64},
  };
  for (const Case& spec : cases) {
    SCOPED_TRACE(spec.name);
    Twins(tables_of(spec), device()).expect_same_plan();
  }
}

TEST_P(DevicePlanner, MatchesTheHostOnMoreRequestsThanAGridHasRows) {
  if (GetParam().modelled && info().gpus.at(device().index).sms != 132) {
    GTEST_SKIP() << "once is enough for the model";
  }
  Twins(tables_of({.requests = behind(16, copies(70000, 0)), .heads = {1, 1}}), device())
      .expect_same_plan();
}

TEST_P(DevicePlanner, MatchesTheHostOnBadValues) {
  const Scenario scenario = tables_of({.requests = shuffled(tree(5, {512, 256, 256, 9}))});
  Twins twins(scenario, device());
  for (const int row : {100, 7, 8}) {
    scenario.block_table.set({row, row % 60}, -row);
    twins.expect_same_plan();
    scenario.seq_lens.set({row + 20}, -1);
    twins.expect_same_plan();
  }
}

// 33 SMs leave one outside any gang. A prefill has no gangs, so the rows come from sharers, whose
// trunk is long enough to pay for the spare members of the last request.
TEST_P(DevicePlanner, FormsGangsWhoseSpareMembersDoNoHarm) {
  const std::tuple<Dims, int, int, bool> cases[] = {{kSmallLatent, 2, 33, false},
                                                    {kSmallLatent, 4, 4, false},
                                                    {kSmallLatent, 2, 6, true},
                                                    {{16}, 2, 4, false}};
  for (const auto& [dims, gang, sms, is_invariant] : cases) {
    SCOPED_TRACE(testing::Message()
                 << "dim " << dims.qk << ", " << gang << " of " << sms << " SMs");
    GetParam().resize(sms);
    Case spec{.requests = lengths({1}),
              .heads = {16, 1},
              .dims = dims,
              .plan = {.causal = false, .batch_invariant = is_invariant}};
    const int tile_queries = Twins(Scenario(spec), device()).tile_rows() / 16;
    spec.requests = behind(gang == 2 ? 1280 : 1792, copies(gang * tile_queries, 0)) + lengths({1});
    const Scenario scenario(spec);
    Twins twins(scenario, device());
    twins.expect_same_plan();
    EXPECT_TRUE(matches_reference(scenario, twins.run()));
    if (info().gpus.at(device().index).sms % gang != 0 && GetParam().is_real_gpu()) continue;
    EXPECT_TRUE(in_gangs_of(twins.shares(), gang));
    EXPECT_TRUE(has_spares(twins.shares()));
  }
}

TEST_P(DevicePlanner, GangsUpOn128HeadsButNotOn16) {
  GetParam().resize(132);
  for (const int heads : {128, 16}) {
    const Scenario scenario({.requests = lengths({4, 65, 4097, 900}),
                             .heads = {heads, 1},
                             .dims = {576, 512, Cache::latent},
                             .page_size = 64},
                            Scenario::kTablesOnly);
    Twins twins(scenario, device());
    twins.expect_same_plan();
    EXPECT_EQ(in_gangs_of(twins.shares(), 2), heads == 128);
    EXPECT_FALSE(has_spares(twins.shares()));
  }
}

// In a gang, every member would have an item for each short range: more than the plan holds.
TEST_P(DevicePlanner, GivesUpItsGangsBeforeAnySharing) {
  GetParam().resize(4);
  Requests pairs;
  for (int i = 0; i < 16; ++i) pairs = pairs + behind(768, copies(2, 1));
  const Scenario scenario({.requests = behind(256 * 640, pairs),
                           .heads = {16, 1},
                           .dims = {16, 8, Cache::rope_apart},
                           .page_size = 256},
                          Scenario::kTablesOnly);
  const Plan plan = scenario.plan(device());
  EXPECT_EQ(plan.stats().shared_nodes, 17) << plan.describe();
  EXPECT_EQ(plan.describe().find("with more memory"), std::string::npos);
  Twins(scenario, device()).expect_same_plan();
}

TEST_P(DevicePlanner, KeepsAStateForEachPartAsStatesRunOutWithSinkTokens) {
  const Scenario scenario({.requests = shuffled(tree(2, {512, 256, 20}) + lengths({2000})),
                           .heads = {2, 1},
                           .dims = {16},
                           .plan = {.window = {700, 0}, .sink_tokens = 300}});
  const Reference reference(scenario);
  Twins twins(scenario, device());
  const std::int64_t least = 2 * scenario.query_tokens;
  std::int64_t states = twins.expect_same_plan().states;
  EXPECT_GT(states, least);
  while (states > least && !HasFailure()) {
    twins.limit_states(states - 1);
    states = twins.expect_same_plan().states;
    EXPECT_EQ(reference.first_fault(twins.run()), "") << states << " states";
  }
}

// No batch that the model can afford to run outgrows its real budget.
TEST_P(DevicePlanner, StaysRightAsItsStatesRunOut) {
  const Scenario scenario({.requests = shuffled(tree(2, {512, 256, 256, 20}) + lengths({3000})),
                           .heads = {3, 3},
                           .dims = {32}});
  const Reference reference(scenario);
  Twins twins(scenario, device());
  int steps = 0;
  for (std::int64_t states = twins.expect_same_plan().states; states > 0 && !HasFailure();
       ++steps) {
    twins.limit_states(states - 1);
    states = twins.expect_same_plan().states;
    EXPECT_EQ(reference.first_fault(twins.run()), "") << states << " states";
  }
  EXPECT_GT(steps, 0);
}

}  // namespace
}  // namespace trunkline::test
