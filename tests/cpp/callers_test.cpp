// Callers on several threads, while the thread limit changes. `make test-races` runs these under
// ThreadSanitizer, and `make test-sanitize` the last.
#include <gtest/gtest.h>

#include <atomic>
#include <thread>

#include "support/reference.h"
#include "support/training.h"

namespace trunkline::test {
namespace {

constexpr Device kCpu = Device::cpu();
constexpr int kCallers = 3;
constexpr int kRounds = 4;

/// It has shared ranges and cut ones, so the threads of a run meet to merge.
Case forest() {
  return {.requests = with_queries({1, 9, 1}, behind(1024, copies(5, 70)) + lengths({900})),
          .heads = {4, 2},
          .dims = {32},
          .plan = {.num_splits = 2}};
}

/// An `Array` notes its device, so each caller makes its own, or is given views.
void call_at_once(const std::function<void()>& calls) {
  set_num_threads(3);
  std::atomic<int> running = kCallers;
  std::vector<std::thread> callers(kCallers);
  for (std::thread& caller : callers) {
    caller = std::thread([&] {
      calls();
      --running;
    });
  }
  for (int turn = 0; running > 0; ++turn) {
    set_num_threads(1 + turn % 4);
    std::this_thread::sleep_for(std::chrono::microseconds(300));
  }
  for (std::thread& caller : callers) caller.join();
  set_num_threads(0);
}

class Callers : public testing::Test {
 protected:
  template <class Call>
  void expect_reference_at_once(Call call) {
    call_at_once([&] {
      for (int round = 0; round < kRounds; ++round) {
        const Result result = scenario_.blank_result();
        call(result.on(kCpu));
        EXPECT_EQ(reference_.first_fault(result), "");
      }
    });
  }

  const Scenario scenario_{forest()};
  const Reference reference_{scenario_};
  const Inputs inputs_ = scenario_.inputs(kCpu);
  const Batch batch_ = scenario_.batch(kCpu);
  const PlanOptions options_ = scenario_.spec.plan;
};

TEST_F(Callers, MayEachHaveAPlanOrNone) {
  expect_reference_at_once(
      [&](const Outputs& outputs) { Plan(inputs_, batch_, options_).run(inputs_, outputs); });
  expect_reference_at_once(
      [&](const Outputs& outputs) { paged_attention(inputs_, batch_, outputs, options_); });
}

TEST_F(Callers, MayUpdateRunAndInspectOnePlan) {
  Plan plan(inputs_, batch_, options_);
  expect_reference_at_once([&](const Outputs& outputs) {
    plan.update(batch_);
    plan.run(inputs_, outputs);
    EXPECT_GT(plan.stats().shared_nodes, 0);
    EXPECT_FALSE(plan.ranges().ranges.empty());
  });
}

TEST(BackwardCallers, GetTheBitsOfOneThread) {
  // The first sequence's tasks add to the same keys in turn. The next four reuse each other's sums,
  // and the short ones those of their threads.
  const Case spec{
      .requests = with_queries({260, 5, 5, 5, 5, 9, 9, 9}, copies(5, 260) + copies(3, 20)),
      .heads = {4, 2},
      .dims = {8},
      .scoring = {.sink_logits = always(1)},
      .keys = Keys::packed};
  const Scenario scenario(spec);
  set_num_threads(1);
  const BackwardCall serial({scenario, scenario.run(kCpu)}, kCpu);
  serial();
  call_at_once([&] {
    for (int round = 0; round < kRounds; ++round) {
      const Derived derived = serial.training.blank();
      attention_backward(serial.inputs, serial.batch, serial.upstream, derived.on(kCpu),
                         serial.plan, serial.run);
      EXPECT_TRUE(derived.same_bits(serial.derived));
    }
  });
}

}  // namespace
}  // namespace trunkline::test
