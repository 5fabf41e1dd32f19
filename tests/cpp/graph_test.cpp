// CUDA graphs. On the CPU a replay repeats the calls, so these also test updates within a capacity.
#include <optional>

#include "cases/cases.h"
#include "fixture.h"
#include "support/engine.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Graphs);
ON_EVERY_GPU(GpuGraphs);

/// Eight decoding requests of up to 4,000 tokens.
Case decode(Requests requests) {
  return {.requests = std::move(requests),
          .heads = {4, 1},
          .dims = {64},
          .padded_to = {.requests = 8, .table_width = 250, .pages = 1300}};
}

Case on_one_prefix() { return decode(behind(48, copies(8, 16))); }
Case on_a_long_prefix() { return decode(behind(1500, copies(6, 30))); }

/// Replays a graph over batches that have only their shapes in common.
void replay_random_steps(const Backend& backend, const Case& like,
                         const std::function<Calls(const Engine&, Plan&)>& capture) {
  Engine engine(backend, random_step(like, 0));
  Plan plan = engine.plan();
  const Calls replay = capture(engine, plan);
  for (unsigned seed = 1; seed <= (backend.is_real_gpu() ? 30 : 6); ++seed) {
    engine.load(Scenario(random_step(like, like.seed + seed)));
    replay();
    ASSERT_TRUE(matches_reference(engine.held(), engine.result())) << "seed " << like.seed + seed;
  }
}

Calls update_and_run(const Engine& engine, Plan& plan) {
  return engine.queue->capture([&] { engine.step(plan); });
}

Case engine_shapes(unsigned seed, int query_tokens) {
  return {.heads = {6, 3},
          .dims = {32},
          .plan = {.capacity = Capacity{24, query_tokens == 0 ? 24 : query_tokens}},
          .padded_to = {24, query_tokens, 80, 500},
          .seed = seed};
}

TEST_P(Graphs, OneOfUpdateAndRunServesAnyDecodeBatch) {
  replay_random_steps(GetParam(), engine_shapes(100, 0), update_and_run);
}

TEST_P(Graphs, OneOfUpdateAndRunServesAnyMixOfPrefillAndDecode) {
  replay_random_steps(GetParam(), engine_shapes(200, 96), update_and_run);
}

TEST_P(Graphs, OneOfUpdateAndRunServesCsrWindowsAndBatchInvariance) {
  Case like = engine_shapes(300, 48);
  like.csr = true;
  like.plan.window = {600, 0};
  like.plan.batch_invariant = true;
  replay_random_steps(GetParam(), like, update_and_run);
}

TEST_P(Graphs, OneOfUpdateAndRunServesEveryOptionalArray) {
  const PerHead each{scattered(0.5, 1.5)};
  replay_random_steps(
      GetParam(),
      {.heads = {2, 1},
       .dims = {16},
       .plan = {.window = {300, 0}, .capacity = Capacity{10, 40}, .sink_tokens = 20},
       .scoring =
           {{scattered(0, 0.01)}, each, each, each, scattered(0, 4), DType::float32, binary_tree},
       .append = Appending{.rotary_dim = 8},
       .batch_index = true,
       .seqused_q = true,
       .left_pad = true,
       .precision = kBf16OverFp8,
       .padded_to = {10, 40, 60, 250},
       .seed = 700},
      update_and_run);
}

TEST_P(Graphs, OneOfUpdateAndRunServesDenseOrPackedKeys) {
  for (const Keys keys : {Keys::dense, Keys::packed}) {
    replay_random_steps(GetParam(),
                        {.heads = {2, 1},
                         .dims = {16},
                         .plan = {.capacity = Capacity{6, 40}, .attention_chunk = 200},
                         .keys = keys,
                         .padded_to = {6, 40, 30, 200},
                         .seed = 800},
                        update_and_run);
  }
}

TEST_P(Graphs, OneOfRunAloneFollowsUpdatesOutsideIt) {
  for (const bool tables_on_host : {false, true}) {
    Case like = engine_shapes(tables_on_host ? 400 : 500, 48);
    like.tables_on_host = tables_on_host;
    replay_random_steps(GetParam(), like, [](const Engine& engine, Plan& plan) {
      return [&, run = engine.queue->capture([&] { engine.run(plan); })] {
        engine.update(plan);
        run();
      };
    });
  }
}

TEST_P(Graphs, OneOfASingleCallServesAnyBatch) {
  Case like = engine_shapes(600, 48);
  // A GPU cannot read the offsets during a capture, so it takes its capacity from q.
  if (!device().is_cpu()) like.plan.capacity.reset();
  replay_random_steps(GetParam(), like, [](const Engine& engine, Plan& /*plan*/) {
    return engine.queue->capture([&] { engine.attend(); });
  });
}

TEST_P(Graphs, AShortSharedBatchGivesWayToLongStrangersAndPadding) {
  Engine engine(GetParam(), on_one_prefix());
  Plan plan = engine.plan();
  const Calls replay = update_and_run(engine, plan);
  for (const Case& step : {on_one_prefix(), decode(copies(5, 4000)), decode({})}) {
    engine.load(Scenario(step));
    replay();
    EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
  }
}

TEST_P(Graphs, AReplayGivesTheBitsAndStatsOfAFreshPlan) {
  Engine engine(GetParam(), on_one_prefix());
  Plan plan = engine.plan();
  const Calls replay = update_and_run(engine, plan);
  const Scenario step(on_a_long_prefix());
  engine.load(step);
  replay();
  EXPECT_EQ(plan.describe(engine.stream), step.plan(device()).describe());
  EXPECT_GT(plan.stats(engine.stream).shared_nodes, 0);
  EXPECT_TRUE(engine.result().same_bits(step.run(device())));
}

TEST_P(Graphs, OneUpdateServesSeveralLayers) {
  Engine first(GetParam(), on_one_prefix());
  Engine second(GetParam(), on_one_prefix());
  Plan plan = first.plan();
  const Calls replay = first.queue->capture([&] {
    first.step(plan);
    plan.run(second.inputs, second.outputs, {}, first.stream);
  });
  Case layer = on_a_long_prefix();
  first.load(Scenario(layer));
  layer.data.v = [](int token, int /*head*/) { return token % 7; };
  second.load(Scenario(layer));
  replay();
  EXPECT_TRUE(matches_reference(first.held(), first.result()));
  EXPECT_TRUE(matches_reference(second.held(), second.result()));
}

TEST_P(Graphs, ALargerBatchAfterTheCaptureMovesNothing) {
  const Engine engine(GetParam(), {.requests = behind(600, copies(2, 40)), .dims = {64}});
  Plan plan = engine.plan();
  const Calls replay = update_and_run(engine, plan);

  const Scenario large({.requests = behind(32, copies(512, 1)), .heads = {1, 1}, .dims = {8}});
  EXPECT_TRUE(matches_reference(large, large.run(device())));
  std::vector<Array> bystanders;
  for (std::int64_t size = 64; size <= 1 << 18; size *= 4) {
    bystanders.emplace_back(DType::float32, Shape{size}).on(device());
  }
  replay();
  EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
  for (const Array& array : bystanders) {
    array.fetch();
    EXPECT_TRUE(array.bytes() == Bytes(array.bytes().size(), kPoison));
  }
}

TEST_P(GpuGraphs, ACapturedPlanMayShrinkButNotGrow) {
  Engine engine(GetParam(), on_a_long_prefix());
  Plan plan = engine.plan();
  const Calls replay = engine.queue->capture([&] { engine.run(plan); });
  const Scenario larger(decode(copies(9, 20)));
  EXPECT_TRUE(rejects("capacity", [&] { plan.update(larger.batch(device())); }));
  replay();
  EXPECT_TRUE(matches_reference(engine.held(), engine.result()));

  Case spec = decode(copies(3, 20));
  spec.padded_to.requests = 0;
  const Scenario smaller(spec);
  plan.update(smaller.batch(device()));
  EXPECT_TRUE(matches_reference(smaller, smaller.run(plan, device())));
}

TEST_P(GpuGraphs, APlanMayBeMadeInsideACapture) {
  Engine engine(GetParam(), on_one_prefix());
  std::optional<Plan> plan;
  const Calls replay = engine.queue->capture([&] { engine.run(plan.emplace(engine.plan())); });
  ASSERT_TRUE(plan.has_value());
  EXPECT_TRUE(rejects("graph", [&] { plan->check(); }));
  for (const Case& step : {on_a_long_prefix(), on_one_prefix()}) {
    engine.load(Scenario(step));
    replay();
    const Result replayed = engine.result();
    EXPECT_TRUE(matches_reference(engine.held(), replayed));
    EXPECT_TRUE(Scenario(step).run(*plan, device()).same_bits(replayed));
  }
}

TEST_P(GpuGraphs, AGraphOutlivesItsPlan) {
  Engine engine(GetParam(), on_one_prefix());
  Plan plan = engine.plan();
  const Calls replay = engine.queue->capture([&] {
    Plan dropped = std::move(plan);
    engine.step(dropped);
  });
  const Scenario step(on_a_long_prefix());
  const Result expected = step.run(device());  // by a plan that would reuse freed memory
  engine.load(step);
  replay();
  EXPECT_TRUE(engine.result().same_bits(expected));
}

TEST_P(GpuGraphs, APlanInUseOnAnotherStreamCanBeCaptured) {
  const Engine eager(GetParam(), on_a_long_prefix());
  const Engine captured(GetParam(), on_a_long_prefix());
  Plan plan = eager.plan();
  eager.run(plan);
  const Calls replay = captured.queue->capture([&] { captured.run(plan); });
  const Result expected = eager.result();
  replay();
  EXPECT_TRUE(captured.result().same_bits(expected));
}

TEST_P(GpuGraphs, WhatCannotBeCapturedIsRefusedAndSpoilsNothing) {
  Engine engine(GetParam(), on_one_prefix());
  Plan plan = engine.plan();
  const Scenario step(on_a_long_prefix());
  const Calls replay = engine.queue->capture([&] {
    EXPECT_TRUE(rejects("capturing", [&] { plan.stats(engine.stream); }));
    EXPECT_TRUE(rejects("capturing", [&] { plan.describe(engine.stream); }));
    EXPECT_TRUE(rejects("capturing", [&] { plan.check(engine.stream); }));
    EXPECT_TRUE(
        rejects("block_table", [&] { plan.update(step.batch(Device::cpu()), engine.stream); }));
    engine.step(plan);
  });
  engine.load(step);
  replay();
  EXPECT_TRUE(matches_reference(step, engine.result()));
}

}  // namespace
}  // namespace trunkline::test
