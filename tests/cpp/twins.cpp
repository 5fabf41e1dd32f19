#include "twins.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <tuple>

#include "api/batch.h"
#include "cuda/backend.h"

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

}  // namespace

Twins::Twins(const Scenario& scenario, Device device)
    : scenario_(scenario),
      device_(device),
      purpose_(
          api::check_plan(scenario.inputs(device), scenario.batch(device), scenario.spec.plan)),
      runner_(cuda::make_runner(device.index, purpose_.settings.shape, scenario.spec.plan.sm_margin,
                                cuda::Lifetime::many_calls)) {
  settings_.model = runner_->cost_model();
  const plan::BatchArrays batch = arrays(Device::cpu());
  room_.capacity = {batch.size, scenario.q.size(0), batch.table_entries()};
  settings_.limits = plan::limits_for(room_.capacity, settings_);
}

Tally Twins::expect_same_plan() {
  plan::HostExecutor executor;
  const plan::Planned host = plan::run_all_stages(executor, arrays(Device::cpu()), settings_);
  runner_->update(arrays(device_), settings_, room_, nullptr);
  const plan::Fetched fetched = runner_->fetch(nullptr);
  const plan::Planned& gpu = fetched.planned;

  const Tally tally = *host.work.tally;
  items_.assign(host.work.items, host.work.items + tally.items);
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

Result Twins::run() const {
  Result result = scenario_.blank_result();
  runner_->run(
      api::check_run(scenario_.inputs(device_), result.on(device_), {}, purpose_, {}, {}).problem,
      nullptr, nullptr);
  result.fetch();
  return result;
}

plan::BatchArrays Twins::arrays(Device device) const {
  return api::check_batch(scenario_.batch(device), purpose_);
}

}  // namespace trunkline::test
