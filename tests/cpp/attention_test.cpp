// Every case on every back end, against the reference.
#include "cases.h"
#include "fixture.h"

namespace trunkline::test {
namespace {

void check(const Scenario& scenario, const Reference& reference, const Backend& backend) {
  SCOPED_TRACE(backend.name + ", " + scenario.spec.precision->name);
  backend.select();
  Plan plan = scenario.plan(backend.device);
  EXPECT_EQ(reference.first_fault(scenario.run(plan, backend.device)), "");

  EXPECT_NO_THROW(plan.check());

  const PlanStats stats = plan.stats();
  EXPECT_EQ(stats.requests, std::ssize(scenario.spec.requests));
  EXPECT_EQ(stats.query_tokens, scenario.query_tokens);
  EXPECT_EQ(stats.kernel, backend.kernel);
  EXPECT_EQ(stats.kv_bytes_read + stats.kv_bytes_saved, scenario.per_request_kv_bytes);
  EXPECT_GE(stats.kv_bytes_read, scenario.distinct_kv_bytes);
  EXPECT_TRUE(stats.shared_nodes + stats.declined_nodes > 0 || !scenario.spec.must_find);
  EXPECT_TRUE(stats.shared_nodes > 0 || !scenario.spec.must_share) << plan.describe();
}

using Attention = testing::TestWithParam<Case>;

TEST_P(Attention, MatchesReference) {
  Case spec = GetParam();
  const std::vector precisions = spec.precision
                                     ? std::vector{*spec.precision}
                                     : std::vector(kPrecisions.begin(), kPrecisions.end());
  bool ran = false;
  std::size_t turn = spec.name.size();
  for (const Precision precision : precisions) {
    std::vector<Backend> able;
    std::size_t place = turn++;
    for (const Backend& backend : backends()) {
      // The model is slow, so its back ends take bf16 and fp16 in turns. Each kernel gets both.
      const bool sits_out = precisions.size() > 1 && place++ % 2 == 0;
      if (backend.modelled && (spec.large || sits_out)) continue;
      if (backend.supports(precision)) able.push_back(backend);
    }
    if (able.empty()) continue;

    spec.precision = precision;
    const Scenario scenario(spec);
    const Reference reference(scenario);
    for (const Backend& backend : able) check(scenario, reference, backend);
    ran = true;
  }
  if (!ran) GTEST_SKIP() << "too large for these back ends, or in a precision that they lack";
}

/// TRUNKLINE_TEST_SEEDS lengthens the search.
std::vector<Case> random_cases() {
  const char* setting = std::getenv("TRUNKLINE_TEST_SEEDS");
  std::vector<Case> cases(setting == nullptr ? 100 : std::stoi(setting));
  for (unsigned seed = 0; seed < cases.size(); ++seed) cases[seed] = random_case(seed);
  return cases;
}

INSTANTIATE_TEST_SUITE_P(Named, Attention, testing::ValuesIn(named_cases()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Random, Attention, testing::ValuesIn(random_cases()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace trunkline::test
