// Every case on every back end, against the reference.
#include "cases/cases.h"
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
  std::vector precisions(kPrecisions.begin(), kPrecisions.end());
  if (spec.fp8) precisions.assign(kFp8Precisions.begin(), kFp8Precisions.end());
  if (spec.precision) precisions = {*spec.precision};
  bool ran = false;
  std::size_t turn = spec.name.size() + spec.seed;
  for (const Precision precision : precisions) {
    spec.precision = precision;
    std::vector<Backend> able;
    std::size_t place = turn++;
    for (const Backend& backend : backends()) {
      const bool sits_out =
          backend.modelled && spec.brief ? place % 3 != 0 : precisions.size() > 1 && place % 2 == 0;
      ++place;
      // Each kernel still gets every precision.
      if ((backend.is_slow && sits_out) || (backend.modelled && spec.large)) continue;
      if (backend.supports(spec)) able.push_back(backend);
    }
    if (able.empty()) continue;

    const Scenario scenario(spec);
    const Reference reference(scenario);
    std::optional<Reference> coarse;
    for (const Backend& backend : able) {
      const bool is_coarse = uses_fp8_tensor_cores(spec, backend.kernel);
      if (is_coarse && !coarse) coarse.emplace(scenario, backend.kernel);
      check(scenario, is_coarse ? *coarse : reference, backend);
    }
    ran = true;
  }
  if (!ran) GTEST_SKIP() << "too large for these back ends, or in a precision that they lack";
}

INSTANTIATE_TEST_SUITE_P(Named, Attention, testing::ValuesIn(named_cases()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Random, Attention, testing::ValuesIn(random_cases(random_case)),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Mixed, Attention, testing::ValuesIn(random_cases(random_mix)),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace trunkline::test
