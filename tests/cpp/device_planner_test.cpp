// The planner on a GPU gives exactly what it gives on the host. This reaches past the public API.
#include <algorithm>
#include <tuple>

#include "api/batch.h"
#include "api/checks.h"
#include "cases.h"
#include "cuda/backend.h"
#include "fixture.h"

namespace trunkline::test {
namespace {

template <class T, class Equal = std::equal_to<>>
void expect_same(const char* array, const T* on_gpu, const T* on_host, std::int64_t count,
                 Equal equal = {}) {
  const auto index = std::mismatch(on_gpu, on_gpu + count, on_host, equal).first - on_gpu;
  EXPECT_EQ(index, count) << array << "[" << index << "] is "
                          << testing::PrintToString(on_gpu[index]) << ", not "
                          << testing::PrintToString(on_host[index]);
}

auto fields(const plan::Fault& fault) {
  return std::tie(fault.kind, fault.layout, fault.row, fault.column, fault.value, fault.context,
                  fault.table_row);
}

bool same_node(const plan::Node& a, const plan::Node& b) {
  const auto fields = [](const plan::Node& node) {
    return std::tie(node.ranks, node.common, node.children, node.parent, node.chosen, node.above,
                    node.level, node.wasted_ns);
  };
  return fields(a) == fields(b);
}

using Share = std::vector<WorkItem>;

/// One scenario, planned in both places with the same settings.
class Twins {
 public:
  Twins(const Scenario& scenario, Device device)
      : scenario_(scenario),
        device_(device),
        purpose_(
            api::check_plan(scenario.inputs(device), scenario.batch(device), scenario.spec.plan)) {
    settings_.model = runner_->cost_model();
    const plan::BatchArrays batch = arrays(Device::cpu());
    room_.capacity = {batch.size, scenario.q.size(0), batch.table_entries()};
    settings_.limits = plan::limits_for(room_.capacity, settings_);
  }

  /// Only after the first plan, which sizes the GPU's memory.
  void limit_states(std::int64_t states) { settings_.limits.states = states; }

  Tally expect_same_plan() {
    plan::HostExecutor executor;
    const plan::Planned host = plan::make_plan(executor, arrays(Device::cpu()), settings_);
    runner_->update(arrays(device_), settings_, room_, nullptr);
    const plan::Fetched fetched = runner_->fetch(nullptr);
    const plan::Planned& gpu = fetched.planned;

    const Tally tally = *host.work.tally;
    shares_.clear();
    for (int32_t i = 0; i < tally.shares; ++i) {
      shares_.emplace_back(host.work.items + host.work.share_begin[i],
                           host.work.items + host.work.share_begin[i + 1]);
    }
    expect_same("tally", gpu.work.tally, &tally, 1);
    EXPECT_EQ(fields(gpu.requests.fault), fields(host.requests.fault));
    EXPECT_EQ(gpu.requests.page_count, host.requests.page_count);
    EXPECT_EQ(gpu.forest.size, host.forest.size);
    EXPECT_EQ(gpu.choices.shared, host.choices.shared);
    EXPECT_EQ(gpu.choices.declined, host.choices.declined);
    if (testing::Test::HasFailure()) return tally;

    expect_same("rows", gpu.work.rows, host.work.rows, tally.rows);
    expect_same("items", gpu.work.items, host.work.items, tally.items);
    expect_same("share_begin", gpu.work.share_begin, host.work.share_begin,
                settings_.model.max_shares() + 1);
    expect_same("pages", gpu.work.pages, host.work.pages, host.requests.page_count);
    expect_same("nodes", gpu.forest.nodes, host.forest.nodes, host.forest.node_count(), same_node);
    EXPECT_LE(tally.states, settings_.limits.states);
    return tally;
  }

  /// Of the last plan.
  const std::vector<Share>& shares() const { return shares_; }
  int tile_rows() const { return settings_.model.wide.max_rows; }

  Result run() const {
    Result result = scenario_.blank_result();
    runner_->run(
        api::check_run(scenario_.inputs(device_), result.on(device_), {}, purpose_, {}, {}).problem,
        nullptr, nullptr);
    result.fetch();
    return result;
  }

 private:
  plan::BatchArrays arrays(Device device) const {
    return api::check_batch(scenario_.batch(device), purpose_);
  }

  const Scenario& scenario_;
  Device device_;
  api::Purpose purpose_;
  std::unique_ptr<plan::Runner> runner_ =
      cuda::make_runner(device_.index, purpose_.settings.shape, 0, cuda::Lifetime::many_calls);
  plan::Settings settings_ = purpose_.settings;
  plan::Room room_;
  std::vector<Share> shares_;
};

/// The planner reads no K or V, so the least of them will do.
Scenario tables_of(Case spec) {
  spec.dims = {8};
  return Scenario(std::move(spec), Scenario::kTablesOnly);
}

constexpr Dims kSmallLatent{72, 64, Cache::rope_apart};

bool is_spare(const WorkItem& item) { return item.rows.empty(); }

/// Whether each run of `gang` shares goes through the same tokens, with consecutive rows.
bool in_gangs_of(const std::vector<Share>& shares, std::size_t gang) {
  const auto keeps_step = [](const WorkItem& ahead, const WorkItem& item) {
    return is_spare(item) || (item.table == ahead.table && item.tokens == ahead.tokens &&
                              item.heads == ahead.heads && item.rows.begin == ahead.rows.end);
  };
  for (std::size_t i = 0; i < shares.size(); ++i) {
    if (i % gang > 0 && !std::ranges::equal(shares[i - 1], shares[i], keeps_step)) return false;
  }
  return !shares.empty() && shares.size() % gang == 0;
}

bool has_spares(const std::vector<Share>& shares) {
  return std::ranges::any_of(
      shares, [](const Share& share) { return std::ranges::any_of(share, is_spare); });
}

ON_EVERY_GPU(DevicePlanner);

TEST_P(DevicePlanner, MatchesTheHostOnRandomBatches) {
  const unsigned seeds = GetParam().modelled ? 40 : 300;
  const unsigned first = 1000 * info().gpus.at(device().index).sms;  // each back end has its own
  for (unsigned seed = first; seed < first + seeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    Case spec = random_case(seed);
    spec.precision = kBf16;
    const Scenario scenario(spec, Scenario::kTablesOnly);
    Twins(scenario, device()).expect_same_plan();
  }
}

TEST_P(DevicePlanner, MatchesTheHostOnLargeForests) {
  const Requests levels = tree(4, {1024, 512, 256, 256, 128, 30});
  const Case cases[] = {
      {.name = "a trunk", .requests = behind(8192, copies(256, 100)), .heads = {4, 1}},
      {.name = "a tree", .requests = shuffled(levels), .heads = {8, 2}, .page_size = 64},
      {.name = "an invariant tree under a window",
       .requests = with_queries({1, 4}, shuffled(levels)),
       .heads = {3, 3},
       .page_size = 64,
       .plan = {.window = {1800, 0}, .batch_invariant = true},
       .csr = true},
      {.name = "a comb", .requests = shuffled(comb(300, 128, 5)), .heads = {2, 1}, .page_size = 64},
      {.name = "single tokens",
       .requests = shuffled(tree(3, {5000, 700, 300, 9})),
       .heads = {8, 1},
       .page_size = 1},
      {.name = "prefill", .requests = with_queries({2000, 1, 1}, behind(512, copies(9, 2000)))},
      {.name = "past shared memory",
       .requests = shuffled(tree(110, {256, 64, 1})),
       .heads = {1, 1},
       .page_size = 64},
  };
  for (const Case& spec : cases) {
    SCOPED_TRACE(spec.name);
    Twins(tables_of(spec), device()).expect_same_plan();
  }
}

TEST_P(DevicePlanner, MatchesTheHostOnMoreRequestsThanAGridHasRows) {
  if (GetParam().modelled && info().gpus.at(device().index).sms != 132) {
    GTEST_SKIP() << "once is enough for the model";
  }
  Twins(tables_of({.requests = behind(16, copies(70000, 0)), .heads = {1, 1}}), device())
      .expect_same_plan();
}

TEST_P(DevicePlanner, MatchesTheHostOnBadValues) {
  const Scenario scenario = tables_of({.requests = shuffled(tree(5, {512, 256, 256, 9}))});
  Twins twins(scenario, device());
  for (const int row : {100, 7, 8}) {
    scenario.block_table.set({row, row % 60}, -row);
    twins.expect_same_plan();
    scenario.seq_lens.set({row + 20}, -1);
    twins.expect_same_plan();
  }
}

// 33 SMs leave one outside any gang.
TEST_P(DevicePlanner, FormsGangsWhoseSpareMembersDoNoHarm) {
  const std::tuple<Dims, int, int, bool> cases[] = {{kSmallLatent, 2, 33, false},
                                                    {kSmallLatent, 4, 4, false},
                                                    {kSmallLatent, 2, 6, true},
                                                    {{16}, 2, 4, false}};
  for (const auto& [dims, gang, sms, is_invariant] : cases) {
    SCOPED_TRACE(testing::Message()
                 << "dim " << dims.qk << ", " << gang << " of " << sms << " SMs");
    GetParam().resize(sms);
    Case spec{.requests = lengths({1}),
              .heads = {16, 1},
              .dims = dims,
              .plan = {.causal = false, .batch_invariant = is_invariant}};
    const int tile_queries = Twins(Scenario(spec), device()).tile_rows() / 16;
    spec.requests = with_queries({gang * tile_queries, 1},
                                 lengths({dims.is_latent() && gang == 2 ? 330 : 700, 1}));
    const Scenario scenario(spec);
    Twins twins(scenario, device());
    twins.expect_same_plan();
    EXPECT_TRUE(matches_reference(scenario, twins.run()));
    if (info().gpus.at(device().index).sms % gang != 0 && GetParam().is_real_gpu()) continue;
    EXPECT_TRUE(in_gangs_of(twins.shares(), gang));
    EXPECT_TRUE(has_spares(twins.shares()));
  }
}

TEST_P(DevicePlanner, GangsUpOn128HeadsButNotOn16) {
  GetParam().resize(132);
  for (const int heads : {128, 16}) {
    const Scenario scenario({.requests = lengths({4, 65, 4097, 900}),
                             .heads = {heads, 1},
                             .dims = {576, 512, Cache::latent},
                             .page_size = 64},
                            Scenario::kTablesOnly);
    Twins twins(scenario, device());
    twins.expect_same_plan();
    EXPECT_EQ(in_gangs_of(twins.shares(), 2), heads == 128);
    EXPECT_FALSE(has_spares(twins.shares()));
  }
}

// In a gang, every member would have an item for each short range: more than the plan holds.
TEST_P(DevicePlanner, GivesUpItsGangsBeforeAnySharing) {
  GetParam().resize(4);
  Requests pairs;
  for (int i = 0; i < 16; ++i) pairs = pairs + behind(768, copies(2, 1));
  const Scenario scenario({.requests = behind(256 * 640, pairs),
                           .heads = {16, 1},
                           .dims = {16, 8, Cache::rope_apart},
                           .page_size = 256},
                          Scenario::kTablesOnly);
  const Plan plan = scenario.plan(device());
  EXPECT_EQ(plan.stats().shared_nodes, 17) << plan.describe();
  EXPECT_EQ(plan.describe().find("with more memory"), std::string::npos);
  Twins(scenario, device()).expect_same_plan();
}

// No batch that the model can afford to run outgrows its real budget.
TEST_P(DevicePlanner, StaysRightAsItsStatesRunOut) {
  const Scenario scenario({.requests = shuffled(tree(2, {512, 256, 256, 20}) + lengths({3000})),
                           .heads = {3, 3},
                           .dims = {32}});
  const Reference reference(scenario);
  Twins twins(scenario, device());
  int steps = 0;
  for (std::int64_t states = twins.expect_same_plan().states; states > 0 && !HasFailure();
       ++steps) {
    twins.limit_states(states - 1);
    states = twins.expect_same_plan().states;
    EXPECT_EQ(reference.first_fault(twins.run()), "") << states << " states";
  }
  EXPECT_GT(steps, 0);
}

}  // namespace
}  // namespace trunkline::test
