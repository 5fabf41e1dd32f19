// Streams and host threads. While a stream is stalled, work that strays from it sees stale data.
#include <future>

#include "fixture.h"
#include "support/engine.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Streams);

/// Batches of one shape, which share and split differently.
Case step(unsigned seed) {
  const int turn = static_cast<int>(seed);
  return {
      .requests = shuffled(behind(300 + 100 * turn, copies(5 - turn, 9)) + lengths({200}), seed),
      .heads = {4, 1},
      .dims = {64},
      .plan = {.capacity = Capacity{6, 8}},
      .padded_to = {6, 8, 50, 100},
      .seed = seed};
}

/// A GPU may wait for every stream as it first loads a kernel.
Plan warm_plan(Engine& engine) {
  Plan plan = engine.plan();
  engine.step(plan);
  engine.load(engine.held());
  return plan;
}

TEST_P(Streams, CallsFollowTheirStreamAndNeverWaitForIt) {
  Engine engine(GetParam(), step(0));
  Plan plan = warm_plan(engine);
  const auto expect_in_order = [&](const Case& next, const Calls& calls) {
    const Engine source(GetParam(), next);
    const Scenario& scenario = source.held();
    const auto write = [&](const View& to, const View& from, const Array& array) {
      engine.queue->copy(const_cast<void*>(to.data), from.data, array.bytes().size());
    };
    EXPECT_TRUE(engine.queue->stalled([&] {
      write(engine.inputs.q, source.inputs.q, scenario.q);
      write(engine.inputs.k_cache, source.inputs.k_cache, scenario.k_cache);
      write(engine.inputs.v_cache, source.inputs.v_cache, scenario.v_cache);
      write(engine.batch.block_table, source.batch.block_table, scenario.block_table);
      write(engine.batch.seq_lens, source.batch.seq_lens, scenario.seq_lens);
      write(*engine.batch.cu_seqlens_q, *source.batch.cu_seqlens_q, scenario.cu_seqlens_q);
      calls();
    })) << "a call waited for the stream";
    EXPECT_TRUE(matches_reference(scenario, engine.result()));
  };
  expect_in_order(step(1), [&] { engine.step(plan); });
  expect_in_order(step(2), [&] { engine.attend(); });
}

TEST_P(Streams, HostTablesMayBeOverwrittenWhileTheirWorkIsQueued) {
  const auto on_host = [](Case spec) {
    spec.tables_on_host = true;
    return spec;
  };
  Engine engines[] = {{GetParam(), on_host(step(0))},
                      {GetParam(), on_host(step(1))},
                      {GetParam(), on_host(step(2))}};
  const Engine& first = engines[0];
  Plan plan = warm_plan(engines[0]);
  first.queue->stalled([&] {
    for (const Engine& engine : engines) {
      plan.update(engine.batch, first.stream);
      engine.held().block_table.set({0, 0}, -1);
      engine.held().seq_lens.set({0}, -1);
      plan.run(engine.inputs, engine.outputs, {}, first.stream);
    }
  });
  for (const Engine& engine : engines) {
    EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
  }
}

TEST_P(Streams, SeparatePlansDoNotWaitForEachOther) {
  Engine held_up(GetParam(), step(0));
  Engine free(GetParam(), step(1));
  Plan first = warm_plan(held_up);
  Plan second = warm_plan(free);
  EXPECT_TRUE(held_up.queue->stalled([&] {
    held_up.step(first);
    free.step(second);
    free.queue->wait();
  }));
  EXPECT_TRUE(matches_reference(held_up.held(), held_up.result()));
  EXPECT_TRUE(matches_reference(free.held(), free.result()));
}

TEST_P(Streams, CallsOnOnePlanTakeTurnsAcrossStreams) {
  Engine held_up(GetParam(), step(0));
  const Engine other(GetParam(), step(2));
  Plan plan = warm_plan(held_up);
  held_up.queue->stalled([&] {
    held_up.update(plan);
    other.update(plan);
    other.run(plan);
  });
  held_up.queue->wait();
  EXPECT_TRUE(matches_reference(other.held(), other.result()));

  held_up.update(plan);
  held_up.queue->stalled([&] {
    held_up.run(plan);
    other.update(plan);
  });
  EXPECT_TRUE(matches_reference(held_up.held(), held_up.result()));
}

TEST_P(Streams, StatsWaitForThePlansLastCall) {
  Engine engine(GetParam(), step(0));
  Plan plan = warm_plan(engine);
  const Scenario next(step(3));
  engine.load(next);
  engine.queue->stalled([&] { engine.update(plan); });
  const PlanStats stats = plan.stats();
  EXPECT_EQ(stats.kv_bytes_read + stats.kv_bytes_saved, next.per_request_kv_bytes);
}

TEST_P(Streams, APlanMayGrowOrGoWhileItsRunIsQueued) {
  Case spec = step(0);
  spec.padded_to = {.pages = 100};
  spec.plan.capacity.reset();
  Engine small(GetParam(), spec);
  spec.requests = behind(512, copies(40, 3));
  const Engine large(GetParam(), spec);

  Plan plan = warm_plan(small);
  small.queue->stalled([&] {
    Plan dropped = std::move(plan);
    small.run(dropped);
    large.step(dropped);
  });
  EXPECT_TRUE(matches_reference(large.held(), large.result()));
  EXPECT_TRUE(matches_reference(small.held(), small.result()));
}

TEST_P(Streams, ThreadsWithTheirOwnPlansOrOneBetweenThemGetTheSameBits) {
  const Scenario common(step(0));
  Plan common_plan = common.plan(device());
  const Result common_bits = common.run(device());

  const auto work = [&](const Case& own, const Result& own_bits) {
    Engine engine(GetParam(), own);
    const Scenario own_step(own);
    for (int round = 0; round < (GetParam().modelled ? 2 : 20); ++round) {
      engine.load(own_step);
      engine.attend();
      if (!engine.result().same_bits(own_bits)) return false;
      engine.load(common);
      engine.run(common_plan);
      if (!engine.result().same_bits(common_bits)) return false;
    }
    return true;
  };
  std::vector<std::future<bool>> threads;
  for (const unsigned seed : {1, 2, 3}) {
    const Case own = step(seed);
    threads.push_back(std::async(std::launch::async, work, own, Scenario(own).run(device())));
  }
  for (std::future<bool>& thread : threads) EXPECT_TRUE(thread.get());
}

TEST_P(Streams, OneThreadWorksWhileAnotherCaptures) {
  Engine captured(GetParam(), step(0));
  Engine eager(GetParam(), step(1));
  Plan captured_plan = warm_plan(captured);
  Plan eager_plan = warm_plan(eager);
  const Calls replay = captured.queue->capture([&] {
    captured.update(captured_plan);
    std::async(std::launch::async, [&] {
      eager.attend();
      eager.step(eager_plan);
    }).get();
    captured.run(captured_plan);
  });
  replay();
  EXPECT_TRUE(matches_reference(captured.held(), captured.result()));
  EXPECT_TRUE(matches_reference(eager.held(), eager.result()));
}

}  // namespace
}  // namespace trunkline::test
