// A prefill's columns are queued whole, and a GPU's workers take them through a counter.
#include <algorithm>

#include "fixture.h"
#include "support/engine.h"
#include "twins.h"

namespace trunkline::test {
namespace {

ON_EVERY_GPU(Prefill);

Requests prefill(int length, int queries) { return {{.length = length, .queries = queries}}; }

/// Few enough SMs that a prefill which the model can afford is queued.
Case on_three_sms(const Backend& backend, Requests requests) {
  backend.resize(3);
  return {.requests = std::move(requests),
          .heads = {4, 1},
          .dims = {16},
          .plan = {.sm_margin = info().gpus.at(backend.device.index).sms - 3},
          .padded_to = {.requests = 6, .query_tokens = 0, .table_width = 60, .pages = 250}};
}

Tally tally_of(const Case& spec, Device device) {
  const Scenario scenario(spec, Scenario::kTablesOnly);
  return Twins(scenario, device).expect_same_plan();
}

TEST_P(Prefill, OfMiddlingSizeIsQueuedAndNeedsNoStates) {
  GetParam().resize(132);
  for (const Requests& requests : {prefill(2048, 2048), with_queries({1024}, copies(4, 1024))}) {
    const Tally tally = tally_of({.requests = requests, .heads = {32, 8}}, device());
    EXPECT_EQ(tally.states, 0);
    EXPECT_EQ(tally.queued, tally.items);
  }
}

TEST_P(Prefill, IsQueuedWhileTheDecodesBesideItAreNot) {
  const Scenario scenario(
      on_three_sms(GetParam(), lengths({900, 40}) + prefill(300, 300) + lengths({700})));
  Twins twins(scenario, device());
  const Tally tally = twins.expect_same_plan();
  ASSERT_GT(tally.queued, 3);
  ASSERT_LT(tally.queued, tally.items);
  for (int i = 0; i < tally.items; ++i) {
    EXPECT_EQ(twins.items()[i].rows.size() > 4, i >= tally.items - tally.queued) << "item " << i;
  }
  EXPECT_TRUE(matches_reference(scenario, twins.run()));
}

TEST_P(Prefill, StartsItsQueueAfreshInEveryRunAndReplay) {
  const Case spec = on_three_sms(GetParam(), prefill(300, 300));
  ASSERT_GT(tally_of(spec, device()).queued, 3);
  const Scenario scenario(spec);
  Engine engine(GetParam(), spec);
  Plan plan = engine.plan();
  engine.run(plan);
  const Result first = engine.result();
  EXPECT_TRUE(matches_reference(scenario, first));

  const Calls replay = engine.queue->capture([&] { engine.run(plan); });
  for (const Calls& run : {Calls([&] { engine.run(plan); }), replay, replay}) {
    engine.load(scenario);
    run();
    EXPECT_TRUE(engine.result().same_bits(first));
  }
}

TEST_P(Prefill, OneGraphServesBatchesWithAndWithoutAQueue) {
  const auto step = [&](Requests requests) {
    Case spec = on_three_sms(GetParam(), std::move(requests));
    spec.plan.capacity = Capacity{6, 300};
    spec.padded_to.query_tokens = 300;
    return spec;
  };
  Engine engine(GetParam(), step({}));
  Plan plan = engine.plan();
  const Calls replay = engine.queue->capture([&] { engine.step(plan); });
  for (const Requests& requests :
       {prefill(290, 290) + lengths({500}), copies(6, 90), prefill(40, 40) + prefill(270, 260)}) {
    EXPECT_EQ(tally_of(step(requests), device()).queued > 0, requests.front().queries > 1);
    engine.load(Scenario(step(requests)));
    replay();
    EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
  }
}

TEST_P(Prefill, ARunWithTooShortAQLeavesTheQueueWhole) {
  Case spec = on_three_sms(GetParam(), prefill(300, 300));
  spec.plan.capacity = Capacity{6, 305};
  const Engine engine(GetParam(), spec);
  Plan plan = engine.plan();
  Inputs inputs = engine.inputs;
  Outputs outputs = engine.outputs;
  inputs.q.shape[0] = outputs.out.shape[0] = outputs.lse->shape[0] = 7;
  plan.run(inputs, outputs, {}, engine.stream);
  engine.run(plan);
  EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
}

TEST_P(Prefill, ItsItemsGrowWithTheWindowAndNotWithTheContext) {
  const auto tokens_per_query = [](int length, const PlanOptions& mask) {
    const Scenario scenario({.requests = prefill(length, length),
                             .heads = {2, 2},
                             .dims = {8},
                             .page_size = 256,
                             .plan = mask},
                            Scenario::kTablesOnly);
    Twins twins(scenario, device());
    twins.expect_same_plan();
    std::int64_t pairs = 0;
    for (const WorkItem& item : twins.items()) {
      pairs += std::int64_t{item.tokens.size()} * item.rows.size() * item.heads.size();
    }
    return static_cast<int>(pairs / (2 * length)) - twins.tile_rows();
  };
  for (const int length : {2048, 8192}) {
    SCOPED_TRACE(length);
    EXPECT_LE(tokens_per_query(length, {.window = {127, 0}}), 128);
    EXPECT_LE(tokens_per_query(length, {.window = {127, 0}, .sink_tokens = 4}), 132);
    EXPECT_LE(tokens_per_query(length, {.attention_chunk = 256}), 256);
  }
  EXPECT_GT(tokens_per_query(8192, {.window = {1023, 0}}), 512);
}

}  // namespace
}  // namespace trunkline::test
