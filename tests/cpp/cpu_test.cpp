// Threads and the choice of instruction set.
#include <omp.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <iostream>

#include "cases/cases.h"
#include "fixture.h"
#include "support/allocations.h"

namespace trunkline::test {
namespace {

class Cpu : public testing::Test {
 protected:
  void SetUp() override {
    set_isa("");
    set_num_threads(0);
  }
};

TEST_F(Cpu, ForcingAMissingInstructionSetIsAnError) {
  const Info before = info();
  for (const char* isa : {"baseline", "avx2", "avx512", "avx512bf16", "neon", "neonfp16", "mmx"}) {
    if (std::ranges::count(before.isas, isa) > 0) continue;
    EXPECT_TRUE(rejects(isa, [&] { set_isa(isa); }));
  }
  EXPECT_EQ(info().isa, before.isa);
}

TEST_F(Cpu, FindsTheInstructionSetOfTheEmulatedCpu) {
  const char* expected = std::getenv("TRUNKLINE_TEST_BEST_ISA");
  if (expected == nullptr) GTEST_SKIP() << "needs an emulated CPU";
  EXPECT_EQ(info().isa, expected);
  EXPECT_EQ(info().isas.front(), expected);
}

TEST_F(Cpu, APlanOutlivesAChangeOfSettings) {
  const Scenario scenario({.requests = behind(1024, copies(6, 40)), .dims = {32}});
  set_num_threads(4);
  Plan plan = scenario.plan(Device::cpu());
  const Result before = scenario.run(plan, Device::cpu());
  set_isa(info().isas.back());
  set_num_threads(1);
  EXPECT_TRUE(scenario.run(plan, Device::cpu()).same_bits(before));
}

TEST_F(Cpu, ATinyJobTakesOneThread) {
  set_num_threads(16);
  EXPECT_EQ(Scenario({.requests = lengths({10})}).plan(Device::cpu()).stats().workers, 1);
}

TEST_F(Cpu, ANegativeThreadCountIsAnError) {
  EXPECT_TRUE(rejects("threads", [] { set_num_threads(-1); }));
}

// The sanitizers watch that a trial stays inside memory of an awkward size.
TEST_F(Cpu, TheLimitsCanBeMeasuredOnEveryInstructionSet) {
  const Bytes memory(100003);
  for (const std::string& isa : info().isas) {
    set_isa(isa);
    EXPECT_GT(measure_read_bytes_per_second(&memory[1], memory.size() - 1), 0) << isa;
    EXPECT_GT(measure_flops_per_second(DType::bfloat16), 0) << isa;
  }
}

TEST_F(Cpu, GradientsHaveTheSameBitsOnAnyNumberOfThreads) {
  // One long sequence, whose tasks add to the same keys in turn. Then more sequences and heads than
  // have sums of their own at once.
  const Case cases[] = {
      {.requests = with_queries({900}, lengths({700})),
       .heads = {3, 1},
       .dims = {8},
       .plan = {.window = {250, 0}, .sink_tokens = 100},
       .keys = Keys::packed},
      {.requests = with_queries({140, 3, 0}, copies(4, 100) + copies(4, 300) + copies(4, 0)),
       .heads = {8, 4},
       .dims = {8},
       .scoring = {.sink_logits = scattered(0, 3)},
       .keys = Keys::packed}};
  for (const Case& spec : cases) {
    const Training training(spec);
    set_num_threads(1);
    const Derived serial = training.run(Device::cpu());
    EXPECT_TRUE(matches_reference(training, serial, Device::cpu()));
    for (const int threads : {2, 3, 16}) {
      set_num_threads(threads);
      EXPECT_TRUE(training.run(Device::cpu()).same_bits(serial)) << threads << " threads";
    }

    // Of the 16 that it asks for, OpenMP then sends as many as there are idle cores, or only one.
    const int is_dynamic = omp_get_dynamic();
    const int levels = omp_get_max_active_levels();
    omp_set_dynamic(1);
    EXPECT_TRUE(training.run(Device::cpu()).same_bits(serial));
    omp_set_max_active_levels(0);
    EXPECT_TRUE(training.run(Device::cpu()).same_bits(serial));
    omp_set_dynamic(is_dynamic);
    omp_set_max_active_levels(levels);
  }
}

TEST_F(Cpu, TheScratchOfABackwardPassIsLinearInTheLength) {
  set_num_threads(1);
  const auto bytes_for = [](int tokens) {
    const Scenario scenario({.requests = with_queries({tokens}, lengths({tokens})),
                             .heads = {1, 1},
                             .dims = {8},
                             .keys = Keys::packed});
    const BackwardCall call({scenario, scenario.run(Device::cpu())}, Device::cpu());
    const std::int64_t before = allocated_bytes();
    call();
    return allocated_bytes() - before;
  };
  const std::int64_t first_step = bytes_for(1536) - bytes_for(768);
  EXPECT_LE(bytes_for(3072) - bytes_for(1536), 2 * first_step + 4096);
}

[[noreturn]] void decode_and_exit(int threads, const Case& spec) {
  const Scenario scenario(spec);
  set_num_threads(threads);
  const std::string fault = Reference(scenario).first_fault(scenario.run(Device::cpu()));
  std::cerr << fault;
  std::_Exit(fault.empty() ? 0 : 1);
}

using FirstCall = testing::TestWithParam<int>;

TEST_P(FirstCall, HasEnoughScratchForItsThreads) {
  // This style starts the program afresh, so that no earlier call has sized anything.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  for (const Window window : {Window{}, {1023, 0}}) {
    const Case spec{.requests = lengths({20000}), .heads = {28, 4}, .plan = {.window = window}};
    EXPECT_EXIT(decode_and_exit(GetParam(), spec), testing::ExitedWithCode(0), "");
  }
}

TEST_P(FirstCall, HasEnoughScratchForALatent) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  // A few pages, repeated, and a stated result spare the time to fill and check 20,000 rows.
  Request request{.length = 20000};
  for (int i = 0; i < request.length / 16; ++i) request.pages.push_back(1 + i % 50);
  for (const auto& [heads, seen] : {std::pair{16, 20000}, {28, 1024}}) {  // narrow, then wide
    const Case spec{
        .requests = {request},
        .heads = {heads, 1},
        .dims = {576, 512, Cache::latent},
        .plan = {.window = {seen - 1, 0}},
        .data = {.q = always(0), .v = [](int token, int /*head*/) { return token % 16; }},
        .out = always(7.5),
        .lse = always(std::log(seen))};
    EXPECT_EXIT(decode_and_exit(GetParam(), spec), testing::ExitedWithCode(0), "");
  }
}

INSTANTIATE_TEST_SUITE_P(, FirstCall, testing::Values(1, 3, 16, 48),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace trunkline::test
