// Bad values that lie on a GPU: NaN rows, right neighbours, and the CPU's message from `check`.
#include "fixture.h"
#include "support/engine.h"

namespace trunkline::test {
namespace {

ON_EVERY_GPU(BadValues);

constexpr int kPages = 100;
constexpr int kWidth = 40;
constexpr double kWrapsToOne = 0x1p32 + 1;

constexpr Range kSecond{1, 4};  // the tokens of request 1
constexpr Range kLast{8, 11};
constexpr Range kEveryToken{0, 14};

/// Requests 0 to 3 share 32 pages. q has three rows of padding.
Case valid(bool csr) {
  return {.requests = with_queries({1, 3}, behind(512, lengths({5, 40, 0, 17}))) +
                      with_queries({0, 3}, lengths({30, 50})),
          .heads = {3, 3},
          .dims = {32},
          .plan = {.capacity = Capacity{6, 14}},
          .index_dtype = DType::int64,
          .csr = csr,
          .padded_to = {6, 14, kWidth, kPages}};
}

struct Mistake {
  const char* what;
  Array Scenario::*array;
  Index index;
  double value;
  Range nan_tokens;
  bool csr = false;
};

constexpr Mistake kMistakes[] = {
    {"negative length", &Scenario::seq_lens, {1}, -1, kSecond},
    {"longer than its row", &Scenario::seq_lens, {5}, kWidth * 16 + 1, kLast},
    {"length past 32 bits", &Scenario::seq_lens, {1}, kWrapsToOne, kSecond},
    {"bad length with no query", &Scenario::seq_lens, {4}, -5, {}},
    {"first shared page", &Scenario::block_table, {1, 0}, -1, kSecond},
    {"page inside the trunk", &Scenario::block_table, {1, 20}, kPages, kSecond},
    {"last private page", &Scenario::block_table, {1, 34}, 0x1p31 - 1, kSecond},
    {"page past 32 bits", &Scenario::block_table, {5, 3}, kWrapsToOne, kLast},
    {"offsets not from 0", &Scenario::cu_seqlens_q, {0}, 1, kEveryToken},
    {"falling offsets", &Scenario::cu_seqlens_q, {2}, 0, kEveryToken},
    {"offsets past 32 bits", &Scenario::cu_seqlens_q, {6}, 0x1p32 + 11, kEveryToken},
    {"CSR longer than its row", &Scenario::seq_lens, {1}, 600, kSecond, true},
    {"CSR page", &Scenario::block_table, {7}, kPages, {0, 1}, true},
    {"negative CSR offset", &Scenario::page_indptr, {0}, -1, {0, 1}, true},
    {"CSR offset past the table", &Scenario::page_indptr, {6}, 6 * kWidth + 1, kLast, true},
    {"CSR offset between two rows", &Scenario::page_indptr, {1}, 0x1p40, {0, 4}, true},
};

TEST_P(BadValues, SpoilOnlyTheirRowsUntilTheNextUpdate) {
  for (const bool csr : {false, true}) {
    const Scenario good(valid(csr));
    const Reference reference(good);
    Engine engine(GetParam(), valid(csr));
    Plan plan = engine.plan();
    const Calls replay = engine.queue->capture([&] { engine.step(plan); });

    for (const Mistake& mistake : kMistakes) {
      if (mistake.csr != csr) continue;
      SCOPED_TRACE(mistake.what);
      const Scenario bad(valid(csr));
      (bad.*mistake.array).set(mistake.index, mistake.value);
      engine.load(bad);
      replay();
      EXPECT_EQ(reference.first_fault(engine.result(), mistake.nan_tokens), "");
      const std::string message = complaint([&] { plan.check(engine.stream); });
      EXPECT_NE(message, "");
      EXPECT_EQ(message, complaint([&] { bad.plan(Device::cpu()); }));
    }
    engine.load(good);
    replay();
    EXPECT_EQ(reference.first_fault(engine.result()), "");
    EXPECT_NO_THROW(plan.check(engine.stream));
  }
}

TEST_P(BadValues, MoreQueryTokensThanTheCapacitySpoilEveryRow) {
  const Scenario scenario(valid(false));
  scenario.cu_seqlens_q.set({6}, kEveryToken.end + 1);
  Plan plan = scenario.plan(device());
  EXPECT_EQ(Reference(scenario).first_fault(scenario.run(plan, device()), kEveryToken), "");
  EXPECT_TRUE(rejects("capacity", [&] { plan.check(); }));
}

TEST_P(BadValues, ABadPageThatIsSharedSpoilsAllWhoHoldIt) {
  const Scenario scenario(valid(false));
  for (const int row : {0, 1}) scenario.block_table.set({row, 9}, -7);
  Plan plan = scenario.plan(device());
  EXPECT_EQ(Reference(scenario).first_fault(scenario.run(plan, device()), {0, 4}), "");
  EXPECT_NE(complaint([&] { plan.check(); }).find("block_table[0, 9] is -7"), std::string::npos);
  EXPECT_GT(plan.stats().shared_nodes, 0) << "the other two still share";
}

TEST_P(BadValues, OneArrayOnTheGpuIsEnoughToDeferTheCheck) {
  const Scenario scenario(valid(false));
  scenario.seq_lens.set({1}, -1);
  Batch batch = scenario.batch(Device::cpu());
  batch.block_table = scenario.block_table.on(device());
  Plan plan(scenario.inputs(device()), batch, scenario.spec.plan);
  EXPECT_EQ(Reference(scenario).first_fault(scenario.run(plan, device()), kSecond), "");
  EXPECT_TRUE(rejects("seq_lens", [&] { plan.check(); }));
}

TEST_P(BadValues, AQShorterThanThePlannedTokensGivesNanAndWritesNoFurther) {
  const Engine engine(GetParam(), valid(false));
  Plan plan = engine.plan();
  Inputs inputs = engine.inputs;
  Outputs outputs = engine.outputs;
  constexpr int kTokens = 6;
  inputs.q.shape[0] = outputs.out.shape[0] = outputs.lse->shape[0] = kTokens;

  engine.run(plan);
  plan.run(inputs, outputs, {}, engine.stream);
  EXPECT_EQ(Reference(engine.held()).first_fault(engine.result(), {0, kTokens}), "");
  EXPECT_TRUE(rejects("q", [&] { plan.check(engine.stream); }));
  engine.step(plan);
  EXPECT_TRUE(matches_reference(engine.held(), engine.result()));
  EXPECT_NO_THROW(plan.check(engine.stream));
}

}  // namespace
}  // namespace trunkline::test
