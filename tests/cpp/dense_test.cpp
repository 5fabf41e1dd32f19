// Dense K and V, whose batches need no arrays. A GPU reuses the plans of those.
#include "fixture.h"
#include "support/engine.h"

namespace trunkline::test {
namespace {

ON_EVERY_KERNEL(Dense);

Case dense(int batch = 2, int queries = 20, int keys = 70,
           const PlanOptions& plan = {.causal = false}) {
  return {.requests = with_queries({queries}, copies(batch, keys)),
          .heads = {2, 1},
          .dims = {16},
          .plan = plan,
          .keys = Keys::dense,
          .without_lengths = true,
          .sequences = true};
}

testing::AssertionResult attends(const Case& spec, Device device) {
  const Scenario scenario(spec);
  const Result result = scenario.blank_result();
  paged_attention(scenario.inputs(device), scenario.batch(device), result.on(device), spec.plan,
                  scenario.options(device));
  return matches_reference(scenario, scenario.collect(result));
}

/// More shapes than a thread keeps plans for.
void attend_to_others(Device device) {
  for (int keys = 1; keys <= 5; ++keys) EXPECT_TRUE(attends(dense(1, 2, keys), device));
}

TEST_P(Dense, NeedsNoBatchAndTakesPackedKeys) {
  in_new_thread([] {
    const Scenario scenario(dense());
    const Result result = scenario.blank_result();
    paged_attention(scenario.inputs(device()), {}, result.on(device()), {.causal = false});
    EXPECT_TRUE(matches_reference(scenario, scenario.collect(result)));
    EXPECT_TRUE(attends({.requests = with_queries({9, 0, 4}, lengths({9, 5, 70})),
                         .dims = {16},
                         .keys = Keys::packed,
                         .without_lengths = true},
                        device()));
  });
}

TEST_P(Dense, MayBeCalledWhileItsThreadEnds) {
  struct LastCall {
    Device device;
    ~LastCall() { EXPECT_TRUE(attends(dense(), device)); }
  };
  in_new_thread([] {
    thread_local const LastCall last{device()};  // ends after the thread's plans, which are younger
    EXPECT_TRUE(attends(dense(), device()));
  });
}

TEST_P(Dense, ACallIsNeverGivenThePlanOfAnother) {
  const std::pair<const char*, void (*)(Case&)> changes[] = {
      {"values", [](Case& spec) { spec.seed = 1; }},
      {"requests", [](Case& spec) { spec.requests = dense(3).requests; }},
      {"queries", [](Case& spec) { spec.requests = dense(2, 21).requests; }},
      {"keys", [](Case& spec) { spec.requests = dense(2, 20, 69).requests; }},
      {"the same tokens in other sequences",
       [](Case& spec) { spec.requests = dense(4, 10).requests; }},
      {"heads",
       [](Case& spec) {
         spec.heads = {2, 2};
       }},
      {"dims",
       [](Case& spec) {
         spec.dims = {16, 32};
       }},
      {"precision", [](Case& spec) { spec.precision = kFp16; }},
      {"cache", [](Case& spec) { spec.precision = kBf16OverFp8; }},
      {"layout", [](Case& spec) { spec.layout = Layout::head_major; }},
      {"causal", [](Case& spec) { spec.plan.causal = true; }},
      {"window", [](Case& spec) { spec.plan.window.left = 31; }},
      {"sink tokens", [](Case& spec) { spec.plan.sink_tokens = 3; }},
      {"chunk", [](Case& spec) { spec.plan.attention_chunk = 32; }},
      {"softcap", [](Case& spec) { spec.run.softcap = 1; }},
      {"appending", [](Case& spec) { spec.append = Appending{.rotary_dim = 16}; }},
      {"lengths",
       [](Case& spec) {
         spec.requests[1].length = 50;
         spec.without_lengths = false;
         spec.page_size = 70;
         spec.padded_to.table_width = 1;
       }},
      {"left_pad", [](Case& spec) { spec.requests = with_left_pad({30}, spec.requests); }},
  };
  in_new_thread([&] {
    for (const auto& [what, change] : changes) {
      Case spec = dense();
      spec.plan.window.left = 30;
      EXPECT_TRUE(attends(spec, device())) << "before " << what;
      change(spec);
      EXPECT_TRUE(attends(spec, device())) << what;
    }
  });
}

TEST_P(Dense, AStalledStreamHoldsUpNoOtherAndOutlastsItsPlan) {
  in_new_thread([] {
    const Case spec = dense(2, 20, 200, {.num_splits = 2});
    const Engine slow(GetParam(), spec);
    const Engine quick(GetParam(), spec);
    const Engine others[] = {
        {GetParam(), dense(1)}, {GetParam(), dense(3)}, {GetParam(), dense(4)}};
    quick.attend();  // a real GPU waits for every stream when it first loads a kernel
    quick.queue->wait();
    EXPECT_TRUE(slow.queue->stalled([&] {
      slow.attend();
      quick.attend();
      quick.queue->wait();
    }));
    slow.attend();
    for (const Engine& other : others) other.attend();
    for (const Engine* engine : {&slow, &quick, &others[0], &others[2]}) {
      EXPECT_TRUE(matches_reference(engine->held(), engine->result()));
    }
  });
}

TEST_P(Dense, AGraphOwesNothingToTheCallsAroundIt) {
  in_new_thread([] {
    Engine engine(GetParam(), dense());
    const Scenario scenario(dense());
    for (int round = 0; round < 2; ++round) {  // before any such call, and after one
      const Calls replay = engine.queue->capture([&] { engine.attend(); });
      engine.attend();
      EXPECT_TRUE(matches_reference(scenario, engine.result()));
      attend_to_others(device());
      engine.load(scenario);
      replay();
      EXPECT_TRUE(matches_reference(scenario, engine.result()));
      engine.attend();
    }
    engine.queue->wait();
  });
}

}  // namespace
}  // namespace trunkline::test
