// The gradients of every case on every back end, against the reference.
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include "cases/cases.h"
#include "fixture.h"

namespace trunkline::test {
namespace {

/// Whether `deterministic` chooses between two kernels.
bool has_two_ways(const Backend& backend, Dims dims) {
  const int dim = std::max(dims.qk, dims.v);
  return backend.kernel == "sm90" && dim > 64 && dim <= 128;
}

using Backward = testing::TestWithParam<Case>;

TEST_P(Backward, MatchesReference) {
  Case spec = GetParam();
  const std::size_t turn = std::accumulate(spec.name.begin(), spec.name.end(), std::size_t{0});
  // A case gets two precisions. The model is slow, so there it gets one, on one machine with each
  // kernel.
  std::vector precisions{kBf16, turn % 2 == 0 ? kFp32 : kFp16};
  if (backends().front().modelled) precisions = {precisions[turn % 2]};
  if (spec.precision) precisions = {*spec.precision};

  bool ran = false;
  for (std::size_t i = 0; i < precisions.size(); ++i) {
    spec.precision = precisions[i];
    std::vector<Backend> able;
    std::size_t place = turn / 2;
    for (const Backend& backend : backends()) {
      const bool sits_out = place++ % 3 != 0 || spec.large;
      if (backend.supports(spec) && !(backend.modelled && sits_out)) able.push_back(backend);
    }
    if (able.empty()) continue;

    const Training training(spec, (turn / 6 + i) % 3 == 0 ? Loss::output : Loss::both);
    std::map<Device::Kind, GradientReference> references;
    for (const Backend& backend : able) {
      const GradientReference& reference =
          references.try_emplace(backend.device.kind, training, backend.device).first->second;
      SCOPED_TRACE(backend.name + ", " + precisions[i].name);
      backend.select();
      EXPECT_EQ(reference.first_fault(training.run(backend.device)), "");
      if (!has_two_ways(backend, spec.dims)) continue;
      SCOPED_TRACE("deterministic");
      EXPECT_EQ(reference.first_fault(training.run(backend.device, {.deterministic = true})), "");
    }
    ran = true;
  }
  if (!ran) GTEST_SKIP() << "too large for these back ends, or in a precision that they lack";
}

INSTANTIATE_TEST_SUITE_P(Table, Backward, testing::ValuesIn(backward_cases()),
                         testing::PrintToStringParamName());
INSTANTIATE_TEST_SUITE_P(Sweep, Backward, testing::ValuesIn(random_cases(random_training, 30)),
                         testing::PrintToStringParamName());

TEST(GradientReference, AgreesWithFiniteDifferences) {
  const Training training({.requests = with_queries({5, 4}, lengths({9, 2})),
                           .heads = {4, 2},
                           .dims = {8, 16},
                           .plan = {.causal = false, .window = {2, 1}, .sink_tokens = 1},
                           .run = {.scale = -0.4, .softcap = 2, .dropout = {0.3}},
                           .scoring = {{scattered(0.1, 0.4)}, {}, {}, {}, scattered(-1, 1)},
                           .keys = Keys::packed,
                           .precision = kFp32});
  const Scenario& scenario = training.scenario;
  EXPECT_TRUE(matches_reference(scenario, training.forward));

  const Outcome upstream{numbers_of(training.d_forward.out), numbers_of(training.d_forward.lse)};
  Variables at = variables_of(scenario);
  const auto loss = [&] {
    const auto [out, lse] = attend(scenario, at);
    return std::inner_product(out.begin(), out.end(), upstream.out.begin(), 0.0) +
           std::inner_product(lse.begin(), lse.end(), upstream.lse.begin(), 0.0);
  };
  const Variables gradients = differentiate(scenario, attend(scenario, at).out, upstream).gradients;
  constexpr double kStep = 1e-5;
  for (const Variable of : {kOfQ, kOfK, kOfV, kOfSinks}) {
    ASSERT_FALSE(at[of].empty());
    for (std::size_t i = 0; i < at[of].size(); ++i) {
      const double middle = at[of][i];
      at[of][i] = middle + kStep;
      const double above = loss();
      at[of][i] = middle - kStep;
      const double below = loss();
      at[of][i] = middle;
      EXPECT_NEAR(gradients[of][i], (above - below) / (2 * kStep), 1e-8) << of << ", " << i;
    }
  }
}

ON_EVERY_KERNEL(Gradient);

Case causal(int batch, int tokens, Heads heads, int dim) {
  return {.requests = with_queries({tokens}, copies(batch, tokens)),
          .heads = heads,
          .dims = {dim},
          .keys = Keys::dense,
          .without_lengths = true,
          .sequences = true};
}

TEST_P(Gradient, FollowsTheLibrarysOwnForwardPassThroughEitherOutput) {
  for (const auto& [loss, softcap] : {std::pair{Loss::lse, 0}, {Loss::output, 5}}) {
    Case spec = causal(1, 64, {2, 1}, 32);
    spec.run.softcap = softcap;
    const Scenario scenario(spec);
    const Training training(scenario, scenario.run(device()), loss);
    EXPECT_TRUE(matches_reference(training, training.run(device()), device()));
  }
}

TEST_P(Gradient, OfTheOutputsMayHaveAnyStrides) {
  Training training(causal(2, 32, {4, 1}, 72));
  const auto [d_out, d_lse, unused] = training.d_forward;
  const auto run = [&](const auto& change) {
    BackwardCall call(training, device());
    call.options.deterministic = true;
    change(call.upstream);
    call();
    return call.derived.fetch();
  };
  const auto unchanged = [](Upstream& /*upstream*/) {};

  const Scenario& scenario = training.scenario;
  const Array transposed = scenario.token_array(d_out.dtype(), {4, 72}, Layout::head_major);
  const Array transposed_lse = Array(DType::float32, {2, 4, 32}).transposed(1, 2);
  for (int token = 0; token < 64; ++token) {
    for (int head = 0; head < 4; ++head) {
      transposed.set_row({token, head}, d_out.row({token, head}));
      transposed_lse.set({token / 32, token % 32, head}, d_lse.get({token, head}));
    }
  }
  EXPECT_TRUE(run(unchanged).same_bits(run([&](Upstream& upstream) {
    upstream.d_out = transposed.on(device());
    upstream.d_lse = transposed_lse.on(device());
  })));

  const Derived expanded = run([](Upstream& upstream) {
    upstream.d_out.strides = {0, 0, 0, 1};
    upstream.d_lse.value().strides = {};
  });
  for (int row = 0; row < 64 * 4; ++row) {
    d_out.set_row({row / 4, row % 4}, d_out.row({}));
    d_lse.set({row / 4, row % 4}, d_lse.get({}));
  }
  EXPECT_TRUE(expanded.same_bits(run(unchanged)));
  EXPECT_TRUE(matches_reference(training, expanded, device()));
}

TEST_P(Gradient, OfTheSinkLogitsNeedNotBeAskedFor) {
  Case spec = causal(1, 20, {2, 1}, 16);
  spec.scoring.sink_logits = always(2);
  BackwardCall call(Training(spec), device());
  call.gradients.d_sink_logits.reset();
  call();
  const Derived all = call.training.run(device());
  all.arrays[kOfSinks].poison();
  EXPECT_TRUE(call.derived.fetch().same_bits(all));
}

TEST(LoneKeys, GiveExactZerosOnTheCpu) {
  const Training training({.requests = with_queries({9}, copies(2, 9)),
                           .plan = {.window = {0, 0}},
                           .run = {.dropout = {0.3}},
                           .keys = Keys::packed},
                          Loss::output);
  const Derived derived = training.run(Device::cpu());
  for (const Variable of : {kOfQ, kOfK}) {
    for (const float value : derived.arrays[of].values()) ASSERT_EQ(value, 0);
  }
}

TEST_P(Gradient, OfOneSequenceIsSafeFromNanInAnother) {
  const Training training({.requests = with_queries({20}, copies(3, 20)),
                           .heads = {2, 1},
                           .dims = {72},
                           .keys = Keys::packed,
                           .without_lengths = true});
  const Derived clean = training.run(device(), {.deterministic = true});
  const GradientReference reference(training, device());
  const Scenario& scenario = training.scenario;
  for (const Array& array : {scenario.q, training.forward.out, training.d_forward.out}) {
    array.slice(0, 20, 20).poison();
  }
  for (const Array& array : {scenario.k_cache, scenario.v_cache}) array.slice(1, 20, 20).poison();
  for (const bool deterministic : {false, true}) {
    const Derived spoilt = training.run(device(), {deterministic});
    for (const Variable of : {kOfQ, kOfK, kOfV}) {
      const Array& array = spoilt.arrays[of];
      for (int row = 20 * array.size(1); row < 40 * array.size(1); ++row) {
        const Index at{row / array.size(1), row % array.size(1)};
        EXPECT_TRUE(std::isnan(array.get(at)));
        array.set_row(at, clean.arrays[of].row(at));
      }
    }
    EXPECT_EQ(reference.first_fault(spoilt), "");
  }
}

TEST_P(Gradient, HasTheSameBitsOnEveryDeterministicRun) {
  if (GetParam().modelled) GTEST_SKIP() << "model_test.cpp varies the model's timing";
  const Scenario scenario(device().is_cpu() ? causal(1, 200, {8, 2}, 8)
                                            : causal(1, 4096, {8, 2}, 128));
  const Training training(scenario, scenario.run(device()));
  const Derived first = training.run(device(), {.deterministic = true});
  for (int run = 1; run < (device().is_cpu() ? 5 : 30); ++run) {
    EXPECT_TRUE(training.run(device(), {.deterministic = true}).same_bits(first));
  }
}

/// Has every array that a batch may have, and the same shapes for any `first` up to 40.
Case varied(int first) {
  Requests requests = with_queries({first, 43 - first}, lengths({50 - first, 10 + first}));
  return {.requests = with_left_pad({1, 2}, with_unused_queries({2, 1}, requests)),
          .heads = {2, 1},
          .dims = {72},
          .scoring = {.sink_logits = always(1)},
          .keys = Keys::packed,
          .seed = static_cast<unsigned>(first)};
}

TEST_P(Gradient, OneGraphServesChangingBatches) {
  const auto queue = GetParam().new_queue();
  BackwardCall call(Training(varied(3)), device());
  call.stream = queue->stream();
  const Calls replay = queue->capture([&] { call(); });
  for (const int first : {40, 0}) {
    const Training step(varied(first));
    call.training.scenario.assign(step.scenario);
    call.training.forward.assign(step.forward);
    call.training.d_forward.assign(step.d_forward);
    for (const Array& array : call.derived.arrays) array.poison();
    call.training.scenario.inputs(device());
    call.training.scenario.batch(device());
    call.training.upstream(device());
    call.derived.on(device());
    replay();
    queue->wait();
    EXPECT_TRUE(matches_reference(step, call.derived.fetch(), device()));
  }
}

TEST_P(Gradient, KeepsToItsStreamAndWaitsForNothing) {
  const auto queue = GetParam().new_queue();
  for (const bool tables_on_host : {false, true}) {
    Case spec = varied(30);
    spec.tables_on_host = tables_on_host;
    BackwardCall call(Training(spec), device());
    call.training.run(device());  // a real GPU waits for every stream when it first loads a kernel
    call.stream = queue->stream();

    // The stream itself brings d_out, so work that is on another reads NaN.
    const Array& d_out = call.training.d_forward.out;
    const Array late = d_out.clone();
    late.poison();
    const MutableView to = late.on(device());
    const View from = std::exchange(call.upstream.d_out, to);
    EXPECT_TRUE(queue->stalled([&] {
      queue->copy(to.data, from.data, d_out.bytes().size());
      call();
      if (tables_on_host) call.training.scenario.cu_seqlens_k.poison();
    }));
    queue->wait();
    EXPECT_TRUE(matches_reference(call.training, call.derived.fetch(), device()));
  }
}

}  // namespace
}  // namespace trunkline::test
