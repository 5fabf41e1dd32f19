// What only the CUDA model can arrange: other GPUs, other timings, and capture without a driver.
#include "cuda_model/control.h"
#include "fixture.h"
#include "support/queue.h"

namespace trunkline::test {
namespace {

using cuda_model::Order;
using cuda_model::ScopedMachine;

constexpr Device kGpu = Device::cuda();

/// Has items for the narrow loop, and for the wide one with under and over 64 rows.
Scenario mixed_batch() {
  return Scenario({.requests = behind(400, copies(14, 3) + behind(200, copies(6, 70))),
                   .heads = {12, 3},
                   .dims = {192, 128}});
}

TEST(Gpu, GivesTheSameBitsWhateverTheTiming) {
  const Scenario scenario = mixed_batch();
  const auto run = [&](Order order, std::uint64_t seed) {
    const ScopedMachine machine({.sms = 3, .order = order, .seed = seed});
    return scenario.run(kGpu);
  };
  const Result first = run(Order::earliest, 0);
  EXPECT_TRUE(matches_reference(scenario, first));
  EXPECT_TRUE(run(Order::latest, 0).same_bits(first));
  for (int seed = 0; seed < 8; ++seed) EXPECT_TRUE(run(Order::random, seed).same_bits(first));
}

TEST(Gpu, OtherThanHopperIsAnError) {
  const Scenario scenario({.requests = lengths({20})});
  for (const int major : {8, 10, 12}) {
    const ScopedMachine machine({.major = major});
    EXPECT_FALSE(info().gpus.at(0).supported);
    EXPECT_TRUE(rejects("Hopper", [&] { scenario.run(kGpu); })) << major;
  }
}

TEST(Gpu, Fp32QueriesAreATypeError) {
  EXPECT_THROW(Scenario({.requests = lengths({20}), .precision = kFp32}).run(kGpu), TypeError);
}

TEST(Gpu, RunningOutOfMemoryLeavesTheDeviceUsable) {
  EXPECT_THROW(allocate(kGpu, std::size_t{1} << 50), std::runtime_error);
  const Scenario scenario({.requests = lengths({20})});
  EXPECT_TRUE(matches_reference(scenario, scenario.run(kGpu)));
}

TEST(Gpu, ASecondDeviceLeavesTheCurrentOneAlone) {
  const ScopedMachine machine({.devices = 2});
  const Case spec{.requests = lengths({100}), .dims = {256}};
  for (const int index : {0, 1}) {
    const Scenario scenario(spec);
    EXPECT_TRUE(matches_reference(scenario, scenario.run(Device::cuda(index))));
    int current = -1;
    ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
    EXPECT_EQ(current, 0);
  }
}

TEST(Gpu, QueriesWithACacheOnTheHostAreAnError) {
  const Scenario scenario({.requests = lengths({20})});
  Inputs inputs = scenario.inputs(Device::cpu());
  inputs.q = scenario.q.on(kGpu);
  EXPECT_TRUE(rejects("k_cache", [&] { Plan(inputs, scenario.batch(Device::cpu())); }));
}

TEST(Gpu, ARunCanBeCapturedAndThenPinsItsPlan) {
  const ScopedMachine machine({});
  const Scenario scenario = mixed_batch();
  const Result result = scenario.blank_result();
  const Inputs inputs = scenario.inputs(kGpu);
  const Outputs outputs = result.on(kGpu);
  const Batch batch = scenario.batch(kGpu);
  const auto queue = cuda_queue(kGpu);
  const Stream stream = queue->stream();

  Plan plan(inputs, batch, {}, stream);
  queue->capture([&] {
    plan.run(inputs, outputs, {}, stream);
    EXPECT_TRUE(rejects("capturing", [&] { Plan(inputs, batch, {}, stream); }));
  })();
  queue->wait();
  result.fetch();
  EXPECT_TRUE(matches_reference(scenario, result));
  EXPECT_TRUE(rejects("graph", [&] { plan.update(batch, stream); }));
  EXPECT_TRUE(scenario.run(plan, kGpu).same_bits(result));
}

TEST(Gpu, AGraphKeepsTheMemoryOfADroppedPlan) {
  const ScopedMachine machine({});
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
  EXPECT_EQ(held_after_another_plan(), before + 1);
  graph = nullptr;
  EXPECT_EQ(held_after_another_plan(), before);
}

TEST(Gpu, PlansGiveTheirMemoryBack) {
  const ScopedMachine machine({});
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
