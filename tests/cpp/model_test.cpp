// What only the CUDA model can arrange: other GPUs, other timings, and a count of every call.
#include <cuda.h>

#include <cstdlib>

#include "cuda_model/control.h"
#include "fixture.h"
#include "support/engine.h"

namespace trunkline::test {
namespace {

using cuda_model::Order;
using cuda_model::ScopedMachine;

constexpr Device kGpu = Device::cuda();

class Gpu : public testing::Test {
 protected:
  void SetUp() override {
    cuda_model::machine() = {};
    set_gpu_kernel("");
  }
};

ON_EVERY_GPU(Counted);

/// Has items for the narrow loop, and for the wide one with under and over 64 rows.
Scenario mixed_batch() {
  return Scenario({.requests = behind(400, copies(14, 3) + behind(200, copies(6, 70))),
                   .heads = {12, 3},
                   .dims = {192, 128}});
}

TEST_F(Gpu, GivesTheSameBitsWhateverTheTiming) {
  const Scenario scenario = mixed_batch();
  for (const int major : {8, 9}) {
    const auto run = [&](Order order, std::uint64_t seed) {
      const ScopedMachine machine({.sms = 3, .major = major, .order = order, .seed = seed});
      return scenario.run(kGpu);
    };
    const Result first = run(Order::earliest, 0);
    EXPECT_TRUE(matches_reference(scenario, first));
    EXPECT_TRUE(run(Order::latest, 0).same_bits(first));
    for (int seed = 0; seed < 6; ++seed) EXPECT_TRUE(run(Order::random, seed).same_bits(first));
  }
}

TEST_F(Gpu, EveryOneFromAmpereOnFitsTheLargestDim) {
  const Scenario scenario(
      {.requests = with_queries({1, 40}, lengths({150, 90})), .heads = {6, 3}, .dims = {256}});
  for (const auto [major, minor] : {std::array{8, 0}, {8, 6}, {8, 9}, {9, 0}, {10, 0}, {12, 0}}) {
    const ScopedMachine machine({.major = major, .minor = minor});
    EXPECT_EQ(info().gpus.at(0).kernel, major == 9 ? "sm90" : "sm80");
    EXPECT_TRUE(matches_reference(scenario, scenario.run(kGpu))) << major << "." << minor;
  }
}

TEST_F(Gpu, OneBeforeAmpereIsAnError) {
  const ScopedMachine machine({.major = 7, .minor = 5});
  EXPECT_FALSE(info().gpus.at(0).supported);
  EXPECT_EQ(info().gpus.at(0).kernel, "");
  EXPECT_TRUE(rejects("Ampere", [] { Scenario({.requests = lengths({20})}).run(kGpu); }));
}

TEST_F(Gpu, APlanKeepsTheKernelThatItWasMadeWith) {
  const Scenario scenario({.requests = lengths({20})});
  set_gpu_kernel("sm80");
  Plan plan = scenario.plan(kGpu);
  EXPECT_TRUE(rejects("sm70", [] { set_gpu_kernel("sm70"); }));
  EXPECT_EQ(info().gpus.at(0).kernel, "sm80");
  set_gpu_kernel("");
  plan.update(scenario.batch(kGpu));
  EXPECT_EQ(plan.stats().kernel, "sm80");
  EXPECT_EQ(scenario.plan(kGpu).stats().kernel, "sm90");
}

TEST_F(Gpu, Fp32QueriesAreATypeError) {
  EXPECT_THROW(Scenario({.requests = lengths({20}), .precision = kFp32}).run(kGpu), TypeError);
}

TEST_F(Gpu, RunningOutOfMemoryLeavesTheDeviceUsable) {
  EXPECT_THROW(allocate(kGpu, std::size_t{1} << 50), std::runtime_error);
  const Scenario scenario({.requests = lengths({20})});
  EXPECT_TRUE(matches_reference(scenario, scenario.run(kGpu)));
}

[[noreturn]] void exit_with_state_of_first_gpu() {
  Scenario({.requests = lengths({20})}).run(Device::cuda(1));
  unsigned flags = 0;
  int is_active = 1;
  cuDevicePrimaryCtxGetState(0, &flags, &is_active);
  std::_Exit(is_active);
}

TEST_F(Gpu, AProcessThatUsesOnlyTheSecondGetsNoContextOnTheFirst) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");  // which starts the program afresh
  EXPECT_EXIT(exit_with_state_of_first_gpu(), testing::ExitedWithCode(0), "");
}

TEST_F(Gpu, QueriesWithACacheOnTheHostAreAnError) {
  const Scenario scenario({.requests = lengths({20})});
  Inputs inputs = scenario.inputs(Device::cpu());
  inputs.q = scenario.q.on(kGpu);
  EXPECT_TRUE(rejects("k_cache", [&] { Plan(inputs, scenario.batch(Device::cpu())); }));
}

TEST_P(Counted, AStepIsAFewLaunchesWithNoWaitAndNoAllocation) {
  Case spec{.requests = lengths({5}),
            .dims = {64},
            .plan = {.capacity = Capacity{16, 32}},
            .padded_to = {16, 32, 40, 100}};
  Engine engine(GetParam(), spec);
  Plan plan = engine.plan();
  spec.requests = with_queries({1, 3}, behind(512, copies(16, 9)));
  engine.load(Scenario(spec));

  const cuda_model::Counts before = cuda_model::counts();
  engine.update(plan);
  const int planner_launches = cuda_model::counts().launches - before.launches;
  engine.run(plan);
  const cuda_model::Counts after = cuda_model::counts();
  EXPECT_LE(planner_launches, 3);
  EXPECT_LE(after.launches - before.launches - planner_launches, 2);
  EXPECT_EQ(after.waits, before.waits);
  EXPECT_EQ(after.allocations, before.allocations);
  EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
}

TEST_P(Counted, WithoutACapacityOnlyQueryOffsetsCostAWait) {
  for (const int queries : {1, 2}) {
    const Engine engine(GetParam(), {.requests = with_queries({queries}, copies(3, 20))});
    const int before = cuda_model::counts().waits;
    engine.attend();
    Plan plan = engine.plan();
    EXPECT_EQ(cuda_model::counts().waits, before);
    engine.step(plan);
    EXPECT_EQ(cuda_model::counts().waits > before, queries > 1);
  }
}

TEST_P(Counted, ABatchWithoutArraysIsPlannedOnceForEachOfTwoMasks) {
  const int allocations = cuda_model::live_allocations();
  in_new_thread([] {
    const Engine engine(GetParam(), {.requests = with_queries({20}, copies(2, 40)),
                                     .dims = {16},
                                     .keys = Keys::dense,
                                     .without_lengths = true,
                                     .sequences = true});
    const auto two_layers = [&] {
      paged_attention(engine.inputs, {}, engine.outputs, {.window = {7, 0}}, {}, engine.stream);
      engine.attend();
    };
    two_layers();
    const cuda_model::Counts before = cuda_model::counts();
    two_layers();
    const cuda_model::Counts after = cuda_model::counts();
    EXPECT_LE(after.launches - before.launches, 4);
    EXPECT_EQ(after.waits, before.waits);
    EXPECT_EQ(after.allocations, before.allocations);
    EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
  });
  EXPECT_LE(cuda_model::live_allocations(), allocations);
}

/// Several tiles of keys add to each query's gradient, and several heads to each key's.
Case training_batch(int dim) {
  return {.requests = with_queries({70, 3}, lengths({270, 9})),
          .heads = {2, 1},
          .dims = {dim},
          .scoring = {.sink_logits = always(1)},
          .keys = Keys::packed};
}

TEST_F(Gpu, DeterministicGradientsHaveTheSameBitsWhateverTheTiming) {
  const Training training(training_batch(128));
  for (const int major : {8, 9}) {
    const auto run = [&](Order order) {
      const ScopedMachine machine({.major = major, .order = order, .seed = 5});
      return training.run(kGpu, {.deterministic = true});
    };
    const Derived first = run(Order::earliest);
    EXPECT_TRUE(matches_reference(training, first, kGpu));
    EXPECT_TRUE(run(Order::latest).same_bits(first));
    EXPECT_TRUE(run(Order::random).same_bits(first));
  }
}

TEST_F(Gpu, EveryOneFromAmpereOnFitsTheGradientsOfTheLargestDim) {
  Case spec = training_batch(256);
  spec.requests = with_queries({20}, lengths({40}));
  const Training training(spec);
  for (const auto [major, minor] : {std::array{8, 0}, {8, 6}, {9, 0}, {10, 0}, {12, 0}}) {
    const ScopedMachine machine({.major = major, .minor = minor});
    EXPECT_TRUE(matches_reference(training, training.run(kGpu), kGpu)) << major << "." << minor;
  }
  const ScopedMachine machine({.major = 7, .minor = 5});
  EXPECT_TRUE(rejects("Ampere", [&] { training.run(kGpu); }));
}

TEST_F(Gpu, ABackwardPassWaitsForNothingAndGivesBackItsLinearScratch) {
  for (const bool deterministic : {false, true}) {
    const auto bytes_for = [&](int tokens) {
      Case spec = training_batch(72);
      spec.requests = with_queries({tokens}, lengths({tokens}));
      spec.heads = {1, 1};
      spec.plan.window = {0, 0};
      BackwardCall call(Training(spec), kGpu);
      call.options.deterministic = deterministic;
      const int live = cuda_model::live_allocations();
      const cuda_model::Counts before = cuda_model::counts();
      call();
      EXPECT_EQ(cuda_model::counts().waits, before.waits);
      EXPECT_LE(cuda_model::live_allocations(), live);
      return cuda_model::counts().allocated_bytes - before.allocated_bytes;
    };
    const std::array bytes{bytes_for(128), bytes_for(256), bytes_for(512)};
    EXPECT_LE(bytes[2] - bytes[1], 2 * (bytes[1] - bytes[0]) + 512);
  }
}

TEST_F(Gpu, AGraphKeepsTheMemoryOfADroppedPlan) {
  const Scenario scenario = mixed_batch();
  const Result result = scenario.blank_result();
  const Inputs inputs = scenario.inputs(kGpu);
  const Outputs outputs = result.on(kGpu);
  const Batch batch = scenario.batch(kGpu);
  const auto held_after_another_plan = [&] {
    Plan(inputs, batch).stats();
    return cuda_model::live_allocations();
  };
  const int before = held_after_another_plan();
  const auto queue = cuda_queue(kGpu);

  std::optional<Plan> plan(std::in_place, inputs, batch);
  Calls graph = queue->capture([&] {
    plan->run(inputs, outputs, {}, queue->stream());
    plan.reset();
  });
  EXPECT_GT(held_after_another_plan(), before);
  graph = nullptr;
  EXPECT_EQ(held_after_another_plan(), before);
}

TEST_F(Gpu, PlansGiveTheirMemoryBack) {
  mixed_batch().plan(kGpu);  // frees what earlier tests' graphs have let go of
  const int before = cuda_model::live_allocations();
  {
    const Scenario scenario = mixed_batch();
    Plan plan = scenario.plan(kGpu);
    plan.update(scenario.batch(kGpu));
    scenario.run(plan, kGpu);
    EXPECT_GT(cuda_model::live_allocations(), before);
  }
  EXPECT_EQ(cuda_model::live_allocations(), before);
}

}  // namespace
}  // namespace trunkline::test
