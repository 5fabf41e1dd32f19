// What a plan may take: its capacity, its workspace and its SMs.
#include <algorithm>
#include <cmath>

#include "fixture.h"

namespace trunkline::test {
namespace {

ON_EVERY_BACKEND(Capacities);
ON_EVERY_BACKEND(Workspaces);
ON_EVERY_GPU(SmMargin);

Case within(Capacity capacity, Requests requests) {
  return {.requests = std::move(requests),
          .dims = {64},
          .plan = {.capacity = capacity},
          .padded_to = {.pages = 200}};
}

TEST_P(Capacities, ALargerBatchIsAnErrorAndTheOldOneStays) {
  constexpr Capacity kCapacity{4, 10, 8};
  const Scenario full(within(kCapacity, with_queries({1, 4}, behind(64, copies(4, 64)))));
  Plan plan = full.plan(device());
  for (const Requests& requests :
       {copies(5, 16), copies(4, 129), with_queries({5, 6}, copies(2, 16))}) {
    Case spec = within(kCapacity, requests);
    // Offsets on a GPU cannot be judged without a wait, so they are for `check` to report.
    spec.tables_on_host = requests.front().queries > 1;
    const Scenario larger(spec);
    EXPECT_TRUE(rejects("capacity", [&] { larger.plan(device()); }));
    EXPECT_TRUE(rejects("capacity", [&] { plan.update(larger.batch(device())); }));
    EXPECT_TRUE(matches_reference(full, full.run(plan, device())));
  }
}

TEST_P(Capacities, WithoutMaxPagesTheTableMayWiden) {
  Plan plan = Scenario(within({4, 4}, copies(2, 16))).plan(device());
  const Scenario wider(within({4, 4}, behind(900, copies(4, 200))));
  plan.update(wider.batch(device()));
  EXPECT_TRUE(matches_reference(wider, wider.run(plan, device())));
}

/// Memory of a given size and alignment, between bytes that nothing may write.
class GuardedMemory {
 public:
  GuardedMemory(Device device, std::size_t bytes, int misalignment = 0)
      : before_(kGuardBytes + misalignment),
        bytes_(bytes),
        device_(device),
        memory_(allocate(device, before_ + bytes + kGuardBytes)) {
    fill(kPoison);
  }

  Buffer buffer() const { return {static_cast<char*>(memory_.get()) + before_, bytes_, device_}; }

  void fill(std::uint8_t dirt) const {
    Bytes all(before_ + bytes_ + kGuardBytes, kGuard);
    std::fill_n(&all[before_], bytes_, dirt);
    copy(device_, memory_.get(), all.data(), all.size());
  }

  bool guards_are_intact() const {
    return holds(0, before_, kGuard) && holds(before_ + bytes_, kGuardBytes, kGuard);
  }
  bool is_all(std::uint8_t dirt) const { return holds(before_, bytes_, dirt); }

 private:
  static constexpr std::size_t kGuardBytes = 4096;
  static constexpr std::uint8_t kGuard = 0xA5;

  bool holds(std::size_t offset, std::size_t count, std::uint8_t value) const {
    Bytes found(count);
    copy(device_, found.data(), static_cast<char*>(memory_.get()) + offset, count);
    return found == Bytes(count, value);
  }

  std::size_t before_;
  std::size_t bytes_;
  Device device_;
  std::shared_ptr<void> memory_;
};

std::size_t size_for(const Scenario& scenario, Device device) {
  return workspace_bytes(scenario.inputs(device), scenario.batch(device), scenario.spec.plan);
}

Case on_a_trunk(int requests, unsigned seed = 0) {
  Case spec = within({64, 64, 40}, behind(512, copies(requests, 9)));
  spec.heads = {2, 1};
  spec.seed = seed;
  return spec;
}

TEST_P(Workspaces, TheReportedSizeIsEnoughAndOneByteLessIsAnError) {
  Scenario scenario({.requests = behind(128, copies(GetParam().modelled ? 20 : 528, 2)),
                     .heads = {64, 4},
                     .dims = {16}});
  const std::size_t bytes = size_for(scenario, device());
  const GuardedMemory memory(device(), bytes, 1);
  Buffer& workspace = scenario.spec.plan.workspace.emplace(memory.buffer());
  EXPECT_TRUE(matches_reference(scenario, scenario.run(device())));
  EXPECT_TRUE(memory.guards_are_intact());

  --workspace.bytes;
  EXPECT_TRUE(rejects("workspace", [&] { scenario.plan(device()); }));
  EXPECT_TRUE(rejects(std::to_string(bytes), [&] { scenario.plan(device()); }));
}

TEST_P(Workspaces, AnUpdateThatOutgrowsItIsAnError) {
  Case spec = on_a_trunk(2);
  spec.plan.capacity.reset();
  Scenario small(spec);
  const GuardedMemory memory(device(), size_for(small, device()));
  small.spec.plan.workspace = memory.buffer();
  Plan plan = small.plan(device());
  const Scenario large(on_a_trunk(64));
  EXPECT_TRUE(rejects("workspace", [&] { plan.update(large.batch(device())); }));
  EXPECT_TRUE(matches_reference(small, small.run(plan, device())));
}

TEST_P(Workspaces, NeitherAlignmentNorDirtChangesABit) {
  for (const auto [misalignment, dirt] : {std::array{0, 0xFF}, {1, 0x7F}, {68, 0x00}}) {
    Scenario first(on_a_trunk(1));
    const GuardedMemory memory(device(), size_for(first, device()), misalignment);
    first.spec.plan.workspace = memory.buffer();
    Plan plan = first.plan(device());
    for (const Case& spec : {on_a_trunk(64), on_a_trunk(3), on_a_trunk(64, 1)}) {
      const Scenario step(spec);
      plan.update(step.batch(device()));
      plan.check();
      memory.fill(dirt);
      EXPECT_TRUE(step.run(plan, device()).same_bits(step.run(device())));
      EXPECT_FALSE(memory.is_all(dirt)) << "the workspace went unused";
      EXPECT_TRUE(memory.guards_are_intact());
    }
  }
}

TEST_P(Workspaces, TwoPlansMayTakeTurnsInOne) {
  Scenario first(on_a_trunk(20));
  Scenario second({.requests = tree(2, {512, 256, 5}), .dims = {32}, .plan = {.num_splits = 3}});
  const GuardedMemory memory(device(),
                             std::max(size_for(first, device()), size_for(second, device())));
  first.spec.plan.workspace = second.spec.plan.workspace = memory.buffer();
  Plan first_plan = first.plan(device());
  Plan second_plan = second.plan(device());
  for (int round = 0; round < 2; ++round) {
    EXPECT_TRUE(matches_reference(first, first.run(first_plan, device())));
    EXPECT_TRUE(matches_reference(second, second.run(second_plan, device())));
  }
}

TEST_P(Workspaces, TheSizeFollowsFromShapesOrTheCapacityAlone) {
  const auto size = [](Requests requests, std::optional<Capacity> capacity, int width) {
    return size_for(Scenario({.requests = std::move(requests),
                              .plan = {.batch_invariant = true, .capacity = capacity},
                              .padded_to = {.table_width = width}},
                             Scenario::kTablesOnly),
                    device());
  };
  EXPECT_EQ(size(copies(8, 0), {}, 64), size(tree(2, {256, 256, 256, 256}), {}, 64));
  EXPECT_EQ(size(copies(1, 5), Capacity{8, 8, 64}, 0), size(copies(8, 0), {}, 64));
  EXPECT_LT(size(copies(8, 0), {}, 64), size(copies(8, 0), Capacity{80, 80}, 64));
}

/// In the last, every table entry is live, and one page of each holds both sinks and window.
std::vector<Case> with_sink_tokens() {
  const Requests sharers = with_queries({1, 4}, behind(1024, copies(6, 40)) + lengths({3, 700}));
  const Window window{300, 0};
  std::vector<Case> cases{
      {.requests = sharers, .plan = {.window = window, .sink_tokens = 600}},
      {.requests = sharers, .plan = {.share = false, .window = window, .sink_tokens = 4}},
      {.requests = sharers, .plan = {.window = window, .num_splits = 9, .sink_tokens = 600}},
      {.requests = sharers,
       .plan = {.window = window, .batch_invariant = true, .sink_tokens = 600}},
      {.requests = with_queries({200}, lengths({200})),
       .plan = {.sink_tokens = 4, .attention_chunk = 50}},
      {.requests = copies(9, 48), .plan = {.window = {30, 0}, .sink_tokens = 17}}};
  for (Case& spec : cases) {
    spec.heads = {2, 1};
    spec.dims = {16};
  }
  return cases;
}

TEST_P(Workspaces, TheReportedSizeIsEnoughWithSinkTokens) {
  for (const Case& spec : with_sink_tokens()) {
    Scenario scenario(spec);
    const GuardedMemory memory(device(), size_for(scenario, device()));
    scenario.spec.plan.workspace = memory.buffer();
    scenario.spec.plan.capacity = {std::ssize(spec.requests), scenario.query_tokens,
                                   scenario.block_table.size(1)};
    Plan plan = scenario.plan(device());
    SCOPED_TRACE(plan.describe());
    EXPECT_EQ(plan.describe().find("with more memory"), std::string::npos);
    EXPECT_TRUE(matches_reference(scenario, scenario.run(plan, device())));
    EXPECT_TRUE(memory.guards_are_intact());
  }
}

TEST_P(Workspaces, TheReportedSizeIsEnoughForLargeBatchesWithSinkTokens) {
  const Requests decodes = shuffled(tree(6, {4096, 2048, 300}));
  const Requests prefills = with_queries({1500, 1}, lengths({9000, 20, 1500}));
  for (const Requests& requests : {decodes, prefills}) {
    for (const bool batch_invariant : {false, true}) {
      Scenario scenario(
          {.requests = requests,
           .heads = {4, 1},
           .dims = {8},
           .page_size = 256,
           .plan = {.window = {1000, 0}, .batch_invariant = batch_invariant, .sink_tokens = 3000}},
          Scenario::kTablesOnly);
      const std::size_t bytes = size_for(scenario, device());
      const std::shared_ptr<void> memory = allocate(device(), bytes);
      scenario.spec.plan.workspace = {memory.get(), bytes, device()};
      const PlanStats stats = scenario.plan(device()).stats();
      EXPECT_LE(stats.workspace_bytes, bytes);
      EXPECT_EQ(stats.kv_bytes_read + stats.kv_bytes_saved, scenario.per_request_kv_bytes);
    }
  }
}

/// Every query sees its whole request. With q = 0 it gets the mean of V, which rises by 1 with each
/// head and with every 512 tokens.
Case with_stated_result(const Requests& requests, bool batch_invariant) {
  std::vector<double> seen;
  for (const Request& request : requests) seen.insert(seen.end(), request.queries, request.length);
  return {.requests = requests,
          .heads = {64, 64},
          .dims = {8},
          .page_size = 64,
          .plan = {.causal = false, .batch_invariant = batch_invariant},
          .precision = kFp16,
          .data = {.q = [](int /*token*/, int /*head*/) { return 0; },
                   .k = [](int /*token*/, int /*head*/) { return 1; },
                   .v = [](int token, int head) { return token / 512 + head; }},
          .out = [=](int token, int head) { return (seen[token] / 512 - 1) / 2 + head; },
          .lse = [=](int token, int /*head*/) { return std::log(seen[token]); }};
}

/// Returns the number of back ends whose planner wants more than the reported workspace. The case
/// is large, so the CPU uses only its best instruction set, and the model only plans.
int expect_to_make_do(const Case& spec) {
  const bool runs = !backends().front().modelled;
  Scenario scenario(spec, runs ? Scenario::kEverything : Scenario::kTablesOnly);
  const Reference reference(scenario);
  int short_of_room = 0;
  for (const Backend& backend : backends()) {
    if (backend.device.is_cpu() && backend.kernel != backends().front().kernel) continue;
    SCOPED_TRACE(backend.name);
    backend.select();
    scenario.spec.plan = spec.plan;
    const auto bytes = static_cast<std::int64_t>(size_for(scenario, backend.device));
    scenario.spec.plan.capacity = Capacity{2000, 2000};
    if (scenario.plan(backend.device).stats().workspace_bytes <= bytes) continue;
    ++short_of_room;

    const GuardedMemory memory(backend.device, bytes, 1);
    scenario.spec.plan = spec.plan;
    scenario.spec.plan.workspace = memory.buffer();
    Plan plan = scenario.plan(backend.device);
    EXPECT_LE(plan.stats().workspace_bytes, bytes);
    EXPECT_NE(plan.describe().find("with more memory"), std::string::npos);
    // Sharing costs an invariant row a state for each later chunk, so it may have to go entirely.
    EXPECT_TRUE(plan.stats().shared_nodes > 0 || spec.plan.batch_invariant);
    if (!runs) continue;
    EXPECT_EQ(reference.first_fault(scenario.run(plan, backend.device)), "");
    EXPECT_TRUE(memory.guards_are_intact());
  }
  return short_of_room;
}

TEST(StateBudget, ADeepTreeOrManyRowsMakeDoWithTheReportedWorkspace) {
  Requests deep = copies(104, 0);
  for (int level = 0; level < 24; ++level) deep = behind(512, deep + lengths({0}));
  const Requests many_rows =
      behind(1024, copies(40, 0) + behind(7168, with_queries({24}, copies(40, 0))));
  EXPECT_GT(expect_to_make_do(with_stated_result(deep, false)) +
                expect_to_make_do(with_stated_result(many_rows, true)),
            0)
      << "the forests are too modest";
}

TEST_P(SmMargin, LeavesThatManySmsFree) {
  const int sms = info().gpus.at(device().index).sms;
  Scenario scenario({.requests = behind(2000, copies(6, 300)), .heads = {4, 1}, .dims = {64}});
  const Reference reference(scenario);
  for (const int margin : {sms / 2, sms - 1}) {
    scenario.spec.plan.sm_margin = margin;
    Plan plan = scenario.plan(device());
    EXPECT_LE(plan.stats().workers, sms - margin);
    EXPECT_EQ(reference.first_fault(scenario.run(plan, device())), "");
  }
  scenario.spec.plan.sm_margin = sms;
  EXPECT_TRUE(rejects("sm_margin", [&] { scenario.plan(device()); }));
}

}  // namespace
}  // namespace trunkline::test
