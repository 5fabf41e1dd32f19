// Bad values that lie on a GPU: NaN rows, right neighbours, and the CPU's message from `check`.
#include <utility>

#include "cases/cases.h"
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

/// The last three also have `seqused_q`, `left_pad` and sink tokens.
enum class Form : std::uint8_t { table, csr, indexed, dense, packed };

/// Requests 0 to 3 share 32 pages. q has three rows of padding.
Case valid(Form form = Form::table) {
  Case spec{.requests = with_queries({1, 3}, behind(512, lengths({5, 40, 0, 17}))) +
                        with_queries({0, 3}, lengths({30, 50})),
            .heads = {3, 3},
            .dims = {32},
            .plan = {.capacity = Capacity{6, 14}},
            .index_dtype = DType::int64,
            .csr = form == Form::csr,
            .padded_to = {6, 14, kWidth, kPages}};
  if (form == Form::table || form == Form::csr) return spec;
  spec.requests = with_left_pad({3}, spec.requests);
  spec.requests[1].queries = 2;
  spec.requests[1].unused_queries = 1;
  spec.heads = {2, 1};
  spec.dims = {16};
  spec.plan.window = {60, 0};
  spec.plan.sink_tokens = 20;
  spec.keys = form == Form::indexed ? Keys::paged
              : form == Form::dense ? Keys::dense
                                    : Keys::packed;
  spec.batch_index = form != Form::packed;
  if (form == Form::dense) spec.padded_to.pages = 7;
  return spec;
}

struct BadValue {
  const char* what;
  Array Scenario::*array;
  Index index;
  double value;
  Range nan_tokens;
  Form form = Form::table;
};

constexpr BadValue kBadValues[] = {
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
    {"CSR longer than its row", &Scenario::seq_lens, {1}, 600, kSecond, Form::csr},
    {"CSR page", &Scenario::block_table, {7}, kPages, {0, 1}, Form::csr},
    {"negative CSR offset", &Scenario::page_indptr, {0}, -1, {0, 1}, Form::csr},
    {"CSR offset past the table", &Scenario::page_indptr, {6}, 6 * kWidth + 1, kLast, Form::csr},
    {"CSR offset between two rows", &Scenario::page_indptr, {1}, 0x1p40, {0, 4}, Form::csr},
    {"more used queries than tokens", &Scenario::seqused_q, {1}, 4, kSecond, Form::indexed},
    {"negative used queries", &Scenario::seqused_q, {5}, -1, kLast, Form::indexed},
    {"used queries past 32 bits", &Scenario::seqused_q, {1}, kWrapsToOne, kSecond, Form::dense},
    {"more padding than tokens", &Scenario::left_pad, {5}, 51, kLast, Form::indexed},
    {"negative padding", &Scenario::left_pad, {1}, -1, kSecond, Form::packed},
    {"padding past 32 bits", &Scenario::left_pad, {1}, kWrapsToOne, kSecond, Form::dense},
    {"index past the table", &Scenario::batch_index, {1}, 7, kSecond, Form::indexed},
    {"index past 32 bits", &Scenario::batch_index, {5}, kWrapsToOne, kLast, Form::indexed},
    {"negative index", &Scenario::batch_index, {1}, -1, kSecond, Form::dense},
    {"index past the caches", &Scenario::batch_index, {5}, 7, kLast, Form::dense},
    {"page of the sink tokens", &Scenario::block_table, {5, 1}, kPages, kSecond, Form::indexed},
    {"page of the window", &Scenario::block_table, {5, 34}, -1, kSecond, Form::indexed},
    {"longer than the caches", &Scenario::seq_lens, {1}, kWidth * 16 + 1, kSecond, Form::dense},
    {"longer than its keys", &Scenario::seq_lens, {1}, 554, kSecond, Form::packed},
    {"negative key offset", &Scenario::cu_seqlens_k, {0}, -1, {0, 1}, Form::packed},
    {"key offset past the keys", &Scenario::cu_seqlens_k, {6}, 5000, kLast, Form::packed},
    {"key offset between two", &Scenario::cu_seqlens_k, {1}, kWrapsToOne, {0, 4}, Form::packed},
    {"falling offsets with sinks", &Scenario::cu_seqlens_q, {2}, 0, kEveryToken, Form::packed},
};

TEST_P(BadValues, SpoilOnlyTheirRowsUntilTheNextUpdate) {
  for (const Form form : {Form::table, Form::csr, Form::indexed, Form::dense, Form::packed}) {
    const Scenario good(valid(form));
    const Reference reference(good);
    Engine engine(GetParam(), valid(form));
    Plan plan = engine.plan();
    const Calls replay = engine.queue->capture([&] { engine.step(plan); });

    for (const BadValue& mistake : kBadValues) {
      if (mistake.form != form) continue;
      SCOPED_TRACE(mistake.what);
      const Scenario bad(valid(form));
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
  const Scenario scenario(valid());
  scenario.cu_seqlens_q.set({6}, kEveryToken.end + 1);
  Plan plan = scenario.plan(device());
  EXPECT_EQ(Reference(scenario).first_fault(scenario.run(plan, device()), kEveryToken), "");
  EXPECT_TRUE(rejects("capacity", [&] { plan.check(); }));
}

TEST_P(BadValues, ABadPageThatIsSharedSpoilsAllWhoHoldIt) {
  const Scenario scenario(valid());
  for (const int row : {0, 1}) scenario.block_table.set({row, 9}, -7);
  Plan plan = scenario.plan(device());
  EXPECT_EQ(Reference(scenario).first_fault(scenario.run(plan, device()), {0, 4}), "");
  EXPECT_NE(complaint([&] { plan.check(); }).find("block_table[0, 9] is -7"), std::string::npos);
  EXPECT_GT(plan.stats().shared_nodes, 0) << "the other two still share";
}

TEST_P(BadValues, OneArrayOnTheGpuIsEnoughToDeferTheCheck) {
  const Scenario scenario(valid());
  scenario.seq_lens.set({1}, -1);
  Batch batch = scenario.batch(Device::cpu());
  batch.block_table = scenario.block_table.on(device());
  Plan plan(scenario.inputs(device()), batch, scenario.spec.plan);
  EXPECT_EQ(Reference(scenario).first_fault(scenario.run(plan, device()), kSecond), "");
  EXPECT_TRUE(rejects("seq_lens", [&] { plan.check(); }));
}

TEST_P(BadValues, AQShorterThanThePlannedTokensGivesNanAndWritesNoFurther) {
  const Engine engine(GetParam(), valid());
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

TEST_P(BadValues, ALengthPastAFullCacheAppendsNothing) {
  for (const Keys keys : {Keys::paged, Keys::dense}) {
    const Scenario scenario({.requests = {{.length = 32, .queries = 2}},
                             .dims = {16},
                             .append = Appending{},
                             .keys = keys,
                             .padded_to = {.table_width = 2}});
    scenario.seq_lens.set({0}, 33);
    Plan plan = scenario.plan(device());
    const Result result = scenario.blank_result();
    plan.run(scenario.inputs(device()), result.on(device()));
    result.fetch();
    EXPECT_EQ(Reference(scenario).first_fault(result, {0, 2}), "");
    EXPECT_TRUE(scenario.is_untouched());
    EXPECT_TRUE(rejects("seq_lens", [&] { plan.check(); }));
  }
}

TEST_P(BadValues, APositionPastTheRotaryTablesSpoilsItsRow) {
  Scenario scenario({.requests = with_queries({3, 1}, lengths({33, 9})),
                     .dims = {16},
                     .append = Appending{.rotary_dim = 8}});
  scenario.rotary = {32, 8, false};
  Result result = scenario.run(device());
  EXPECT_NE(std::exchange(result.side_effect, ""), "") << "the key is NaN too";
  EXPECT_EQ(Reference(scenario).first_fault(result, {2, 3}), "");
}

TEST_P(BadValues, ATreeMaskTooNarrowForARequestSpoilsItsRows) {
  Scenario scenario({.requests = with_queries({2, 3, 1}, copies(3, 20)),
                     .dims = {16},
                     .plan = {.causal = false},
                     .scoring = {.tree_mask = binary_tree}});
  const Reference reference(scenario);
  scenario.tree_mask = scenario.tree_mask.slice(1, 0, 2);
  EXPECT_EQ(reference.first_fault(scenario.run(device()), {2, 5}), "");
}

// Once a graph may update a plan, only the GPU knows how many requests it holds.
TEST_P(BadValues, AnArrayWithTooFewRequestsSpoilsTheRest) {
  for (const auto array : {&Scenario::alibi_slopes, &Scenario::k_scale, &Scenario::v_scale}) {
    const PerHead each{scattered(0.5, 1)};
    const Case spec{.requests = copies(4, 20),
                    .dims = {16},
                    .scoring = {.alibi_slopes = each, .k_scale = each, .v_scale = each}};
    const Engine engine(GetParam(), spec);
    Plan plan = engine.plan();
    engine.queue->capture([&] { engine.update(plan); })();
    engine.queue->wait();
    Scenario scenario(spec);
    scenario.*array = (scenario.*array).slice(0, 0, 2);
    const Result result = scenario.run(plan, device());
    if (array == &Scenario::v_scale) result.lse.slice(0, 2, 2).poison();  // which it leaves alone
    EXPECT_EQ(Reference(engine.held()).first_fault(result, {2, 4}), "");
  }
}

}  // namespace
}  // namespace trunkline::test
