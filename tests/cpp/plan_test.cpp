// A plan over its life: many runs, updates, and what it may not depend on.
#include <algorithm>
#include <cmath>

#include "fixture.h"
#include "support/allocations.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(PlanLife);

Case on_a_trunk(int requests, unsigned seed = 0) {
  return {.requests = behind(256, copies(requests, 9)), .dims = {64}, .seed = seed};
}

/// Gives the scenario a pool of 400 pages, since a plan is for one shape of cache.
Scenario in_pool(Case spec) {
  spec.padded_to.pages = 400;
  return Scenario(std::move(spec));
}

TEST_P(PlanLife, OneCallEqualsPlanThenRunWhateverCameBefore) {
  Case spec = on_a_trunk(5);
  spec.run.scale = 0.2;
  for (const PlanOptions& options :
       {PlanOptions{.window = {200, 0}}, {.share = false, .num_splits = 3}, {}}) {
    spec.plan = options;
    const Scenario scenario(spec);
    const Result result = scenario.blank_result();
    paged_attention(scenario.inputs(device()), scenario.batch(device()), result.on(device()),
                    spec.plan, spec.run);
    result.fetch();
    EXPECT_TRUE(result.same_bits(scenario.run(device())));
  }
}

TEST_P(PlanLife, LseIsOptional) {
  const Scenario scenario(on_a_trunk(5));
  const Array out = scenario.blank_result().out;
  scenario.plan(device()).run(scenario.inputs(device()), {out.on(device())});
  out.fetch();
  EXPECT_TRUE(out.bytes() == scenario.run(device()).out.bytes());
}

TEST_P(PlanLife, ServesLayersOfAnyLayout) {
  Case spec = on_a_trunk(20);
  Plan plan = Scenario(spec).plan(device());
  for (const Layout layout : {Layout::token_major, Layout::head_major, Layout::odd_strides}) {
    spec.layout = layout;
    const Scenario layer(spec);
    EXPECT_TRUE(matches_reference(layer, layer.run(plan, device())));
  }
}

TEST_P(PlanLife, SurvivesAMove) {
  const Scenario scenario(on_a_trunk(5));
  Plan plan = Scenario(on_a_trunk(2)).plan(device());
  plan = scenario.plan(device());
  Plan moved(std::move(plan));
  EXPECT_TRUE(matches_reference(scenario, scenario.run(moved, device())));
}

TEST_P(PlanLife, UpdatesToAnySizeAndIgnoresADirtyWorkspace) {
  Plan plan = in_pool(on_a_trunk(1)).plan(device());
  for (const Case& spec :
       {on_a_trunk(64), on_a_trunk(3), on_a_trunk(64, 1), on_a_trunk(0),
        Case{.requests = with_queries({5, 1}, lengths({4000, 0, 70})), .dims = {64}}}) {
    const Scenario step = in_pool(spec);
    plan.update(step.batch(device()));

    Scenario all_nan = step;
    all_nan.q = Array(step.q.dtype(), {step.q.size(0), step.q.size(1), step.q.size(2)});
    all_nan.run(plan, device());

    EXPECT_TRUE(step.run(plan, device()).same_bits(step.run(device())));
  }
}

TEST_P(PlanLife, KeepsItsBatchAfterAFailedUpdate) {
  const Scenario before = in_pool(on_a_trunk(4));
  const Scenario after = in_pool(on_a_trunk(30));
  const Scenario broken = in_pool(on_a_trunk(30));
  broken.block_table.set({29, 16}, 400);

  Plan plan = before.plan(device());
  const std::string description = plan.describe();
  EXPECT_TRUE(rejects("block_table", [&] { plan.update(broken.batch(Device::cpu())); }));
  EXPECT_EQ(plan.describe(), description);
  EXPECT_TRUE(matches_reference(before, before.run(plan, device())));

  plan.update(after.batch(device()));
  EXPECT_TRUE(matches_reference(after, after.run(plan, device())));
}

TEST_P(PlanLife, RunAllocatesNothing) {
  if (GetParam().modelled) GTEST_SKIP() << "the model allocates its threads at each launch";
  const Scenario scenario({.requests = behind(1024, copies(20, 100))});
  const Result result = scenario.blank_result();
  const Inputs inputs = scenario.inputs(device());
  const Outputs outputs = result.on(device());

  const std::int64_t before_planning = allocations();
  Plan plan = scenario.plan(device());
  const std::int64_t before_running = allocations();
  plan.run(inputs, outputs);
  EXPECT_EQ(allocations(), before_running);
  EXPECT_GT(before_running, before_planning) << "the counter is not linked in";
}

TEST_P(PlanLife, GivesTheSameBitsOnEachRun) {
  // A race on a GPU may need many tries to show.
  const int runs = GetParam().is_real_gpu() ? 200 : 5;
  for (const int keys : {512, GetParam().modelled ? 1024 : 32768}) {
    const Scenario scenario(
        {.requests = {{.length = keys, .queries = 3}}, .heads = {4, 1}, .dims = {192, 128}});
    const Result first = scenario.run(device());
    Plan plan = scenario.plan(device());
    for (int run = 1; run < runs; ++run) {
      ASSERT_TRUE(scenario.run(plan, device()).same_bits(first)) << keys << " keys, run " << run;
    }
  }
}

TEST_P(PlanLife, NanInOneQueryStaysInItsRow) {
  constexpr int kToken = 3;
  constexpr int kHead = 5;
  const Scenario scenario({.requests = behind(256, copies(8, 9))});
  const Result expected = scenario.run(device());
  scenario.q.set({kToken, kHead, 17}, NAN);
  const Result result = scenario.run(device());

  const auto is_nan = [](float x) { return std::isnan(x); };
  EXPECT_TRUE(is_nan(result.lse.get({kToken, kHead})));
  EXPECT_TRUE(
      std::ranges::all_of(result.out.slice(0, kToken, 1).slice(1, kHead, 1).values(), is_nan));
  for (const Result* each : {&expected, &result}) {
    each->lse.set({kToken, kHead}, 0);
    for (int d = 0; d < 128; ++d) each->out.set({kToken, kHead, d}, 0);
  }
  EXPECT_TRUE(result.same_bits(expected));
}

}  // namespace
}  // namespace trunkline::test
